import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.images.synthetic import DEFECTS, flawed_flange
from models.inspector import Inspector
from models.scoring.kinds import Kinds, groups
from models.storage.lessons import Lesson
from models.storage.model import Model
from models.training.teaching import teach
from tests.support import fit_tiny, good, jpeg, marked, tiled_tiny


def clusters(seed, kinds, each):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(kinds, 1, 200)) + 0.5 * rng.normal(size=(kinds, each, 200))
    return points / np.linalg.norm(points, axis=-1, keepdims=True)


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 5), st.sampled_from([-1.0, 0.0, 1.0]))
def test_any_number_of_examples_names_its_like_and_nothing_else(seed, count, examples, curvature):
    *taught, other = clusters(seed, count + 1, examples + 1)
    kinds = Kinds({str(n): own[1:] for n, own in enumerate(taught)}, curvature)
    assert [kinds.name(own[0]) for own in taught] == kinds.names
    assert kinds.name(other[0]) == kinds.name(None) == "unknown"


@given(st.integers(0, 99), st.integers(0, 4))
def test_every_defect_is_in_one_group_with_its_like(seed, count):
    found = groups(clusters(seed, count, 6).reshape(-1, 200))
    assert sorted(n for group in found for n in group) == list(range(6 * count))
    assert all(len({n // 6 for n in group}) == 1 for group in found)


@pytest.mark.usefixtures("remembering")
def test_taught_kinds_name_new_defects_and_outlast_other_lessons(real_model, tmp_path):
    def defect(seed, kind):
        return jpeg(flawed_flange(seed, kind))

    lessons = [Lesson(k, defect(n, k), True, kind=k) for k in DEFECTS[:2] for n in (100, 101)]
    model, _ = teach(real_model, lessons)
    teach(model, [Lesson("again", lessons[0].image, True)])[0].save(tmp_path)
    inspector = Inspector(Model.load(tmp_path, "it"), "cpu")
    found = [inspector.inspect(defect(200, kind)).kinds[0] for kind in DEFECTS]
    assert found == [*DEFECTS[:2], "unknown"] and inspector.inspect(good(0)).kinds == ()


def test_each_region_of_a_tiled_frame_gets_its_own_kind(good_files, tiny_backbone):
    model = fit_tiny(good_files[:16], tiny_backbone, tiling=tiled_tiny()).model
    lessons = [Lesson(kind, marked(0, kind), True, kind=kind) for kind in ("red", "blue")]
    result = Inspector(teach(model, lessons)[0], "cpu").inspect(marked(1, "red", "blue"))
    from_the_top = sorted(
        zip(result.mask.regions, result.kinds, strict=True), key=lambda p: p[0].box[1]
    )
    assert [kind for _, kind in from_the_top] == ["red", "blue"]

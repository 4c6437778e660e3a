"""Defects in the training folder are named and left out, and good folders lose nothing.

Good folders, real bottles and the smallest folders get the default number of disturbed copies.
"""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from models.errors import BadFolder
from models.images.datasets import image_files
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.training import oddness
from models.training.fit import fit
from models.training.presets import PRESETS
from tests.support import DATA, TINY, good, needs_data, stained, write_images

pytestmark = pytest.mark.usefixtures("remembering")


def quick_fit(files, **options):
    """On the pretrained backbone: random features cannot tell which images are odd."""
    return fit(files, replace(PRESETS["fast"], training=TINY.training), Rules(), **options)


def defects(folder, count):
    """All with the same stain in the same place, so each has others like it."""
    files = [folder / f"stained {n}.jpg" for n in range(count)]
    for seed, file in enumerate(files):
        file.write_bytes(stained(100 + seed))
    return files


@pytest.mark.parametrize(("goods", "bads"), [(4, 1), (8, 2), (40, 2), (40, 10)])
def test_similar_defects_are_named_and_their_like_is_rejected(
    goods, bads, tmp_path, good_files, request
):
    if goods > 4:
        request.getfixturevalue("few_copies")
    bad = defects(tmp_path, bads)
    fitted = quick_fit([*good_files[:goods], *bad])
    assert sorted(fitted.suspects) == sorted(bad)
    inspector = Inspector(fitted.model, "cpu")
    assert {inspector.inspect(stained(seed)).verdict for seed in range(5)} == {"reject"}
    assert sum(inspector.inspect(good(seed)).verdict == "pass" for seed in range(20)) >= 17


@pytest.mark.usefixtures("few_copies")
def test_defects_that_lie_together_in_a_large_folder_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(oddness, "GROUP", 34)
    bad = defects(tmp_path, 20)
    fitted = quick_fit([*bad, *write_images(tmp_path, map(flange, range(80)), ".jpg")])
    assert set(bad) <= set(fitted.suspects) and len(fitted.suspects) <= 22


@pytest.mark.usefixtures("few_copies")
def test_copies_of_a_defect_are_left_out_with_it(tmp_path, good_files):
    (bad,) = defects(tmp_path, 1)
    copy = shutil.copy(bad, tmp_path / "again.jpg")
    with copy.open("ab") as file:
        file.write(b"\0")
    assert set(quick_fit([*good_files[:20], bad, copy]).suspects) == {bad, copy}


@pytest.mark.parametrize("count", [4, 12, 40])
def test_a_good_folder_loses_nothing(count, good_files):
    assert quick_fit(good_files[:count]).suspects == []


@pytest.mark.usefixtures("few_copies")
def test_outliers_can_be_trusted_and_are_still_named(tmp_path, good_files):
    (bad,) = defects(tmp_path, 1)
    fitted = quick_fit([*good_files[:19], bad], keep_outliers=True)
    assert fitted.suspects == [] and len(fitted.model.spec.calibration.scores) == 20
    assert fitted.most_unusual[0] == bad and len(fitted.most_unusual) == 4


def test_if_too_few_are_left_the_defect_is_named(tmp_path, good_files):
    with pytest.raises(BadFolder, match=r"found 3.*look defective: .*stained 0\.jpg"):
        quick_fit([*good_files[:3], *defects(tmp_path, 1)])


@needs_data
@pytest.mark.parametrize(("goods", "bads"), [(8, 1), (17, 2), (36, 4)])
def test_broken_bottles_among_good_ones(goods, bads):
    root = DATA / "mvtec_bottle"
    bad = image_files(root / "test" / "broken_large")[:bads]
    fitted = quick_fit([*image_files(root / "train")[:goods], *bad])
    assert set(bad) <= set(fitted.suspects)
    unseen = [file for file in image_files(root / "test") if file not in bad]
    results = Inspector(fitted.model, "cpu").inspect_files(unseen)
    passed = np.array([result.verdict == "pass" for result in results])
    is_good = np.array([file.parent.name == "good" for file in unseen])
    assert passed[~is_good].mean() < 0.1 and passed[is_good].mean() > 0.8

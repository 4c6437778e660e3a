"""How well kinds of defect are named and grouped: python -m loadtests.kinds DATA_DIR"""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from loadtests.accuracy import backbone_remembering, fitted
from loadtests.records import record, run_sections
from models.analysis.labelled import results
from models.images.datasets import Labelled, labelled_set
from models.inspector import Inspector
from models.scoring.kinds import Kinds, groups
from models.scoring.result import UNKNOWN
from models.storage.lessons import Lesson, kind_examples
from models.storage.model import Model
from models.training.teaching import teach

TARGET_SETS = ["magnetic_tile", "mvtec_screw", "mvtec_capsule", "pcb_tiles"]
SETS = [*TARGET_SETS, "mvtec_bottle"]
EXAMPLES, DRAWS = 5, 5


def kind_of(item: Labelled) -> str:
    return item.file.parent.name


def rejects(model: Model, items: list[Labelled]) -> list[tuple[str, np.ndarray | None]]:
    """The true kind of each rejected image, and the embedding of its worst region."""
    inspector = Inspector(model)
    return [
        (kind_of(item), inspector.embeddings(result)[0])
        for item, result in results(inspector, items)
        if result.verdict == "reject"
    ]


def one_draw(model: Model, items: list[Labelled], seed: int) -> dict[str, float]:
    by_kind = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(items)):
        by_kind[kind_of(items[index])].append(items[index])
    taught = [item for own in by_kind.values() for item in own[:EXAMPLES]]
    lessons = [Lesson(one.name, one.file.read_bytes(), True, kind=kind_of(one)) for one in taught]
    model, others = teach(model, lessons)[0], [item for item in items if item not in taught]
    examples, found = kind_examples(model.evidence), rejects(model, others)
    curvature = model.spec.network.curvature
    ball, flat = Kinds(examples, curvature), Kinds(examples, 0)
    without = {
        left_out: Kinds({k: own for k, own in examples.items() if k != left_out}, curvature)
        for left_out in examples
    }
    return {
        "rejected": len(found) / len(others),
        "hyperbolic": np.mean([ball.name(point) == kind for kind, point in found]),
        "euclidean": np.mean([flat.name(point) == kind for kind, point in found]),
        "unknown": np.mean([ball.name(point) == UNKNOWN for _, point in found]),
        "new_is_unknown": np.mean([without[kind].name(point) == UNKNOWN for kind, point in found]),
    }


def grouping(model: Model, items: list[Labelled]) -> dict[str, float]:
    kinds, points = zip(
        *(pair for pair in rejects(model, items) if pair[1] is not None), strict=True
    )
    found = groups(np.stack(points))
    right = sum(max(Counter(kinds[n] for n in group).values()) for group in found)
    return {"rejects": len(kinds), "groups": len(found), "purity": right / len(kinds)}


def naming(data: Path) -> None:
    for name in SETS:
        model = fitted(data / name)
        items = [item for item in labelled_set(data / name) if item.defective]
        with backbone_remembering({}):
            draws = [one_draw(model, items, seed) for seed in range(DRAWS)]
            means = {key: float(np.mean([draw[key] for draw in draws])) for key in draws[0]}
            kinds = len(set(map(kind_of, items)))
            record("kinds", [name], {"kinds": kinds} | means | grouping(model, items))


if __name__ == "__main__":
    run_sections(__doc__, naming)

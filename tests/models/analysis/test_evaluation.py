import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

from models.analysis.evaluation import Outcome, evaluate
from models.errors import BadFolder
from models.images.datasets import Labelled, labelled_set


def labelled(folder, index, truth):
    Image.fromarray(truth).save(folder / f"{index}.png")
    return Labelled(folder / "unused", bool(truth.any()), (folder / f"{index}.png",))


def test_metrics_match_scikit_learn(tmp_path):
    rng = np.random.default_rng(0)
    truths = np.zeros((20, 16, 16), np.uint8)
    truths[8:, 3:9, 4:8] = 1
    heats = (rng.normal(size=truths.shape) + truths).astype(np.float32)
    bad = truths.any((1, 2))
    scores = (rng.normal(size=20) + bad).round()  # With ties.
    items = [labelled(tmp_path, index, truth) for index, truth in enumerate(truths)]
    outcomes = [
        Outcome(s, s <= 0, h, (h > 1) & (s > 0)) for s, h in zip(scores, heats, strict=True)
    ]
    metrics, masks = evaluate(items, outcomes), np.stack([outcome.mask for outcome in outcomes])
    assert metrics["image_auroc"] == pytest.approx(roc_auc_score(bad, scores))
    assert metrics["pixel_auroc"] == pytest.approx(roc_auc_score(truths.flat, heats.flat), abs=1e-3)
    expected = average_precision_score(truths.ravel(), heats.ravel())
    assert metrics["pixel_ap"] == pytest.approx(expected, abs=2e-3)
    assert metrics["recall"] == (scores[bad] > 0).mean()
    assert metrics["precision"] == bad[scores > 0].mean()
    assert metrics["false_reject_rate"] == (scores[~bad] > 0).mean()
    assert metrics["iou"] == (masks & truths).sum() / (masks | truths).sum()


def test_aupro_counts_a_small_defect_as_much_as_a_large_one(tmp_path):
    truth, heat = np.zeros((32, 32), np.uint8), np.zeros((32, 32), np.float32)
    truth[:10, :10] = truth[20, 20] = 255
    heat[:10, :10], heat[20, 20] = 1, -1
    metrics = evaluate([labelled(tmp_path, 0, truth)], [Outcome(1, False, heat, heat > 0)])
    assert metrics["aupro"] == pytest.approx(0.5)
    assert metrics["image_auroc"] is None and metrics["false_reject_rate"] is None


def test_masks_are_optional_and_labels_are_not(tmp_path):
    for name in (
        "test/good/a.png",
        "test/dent/a.1.JPG",
        "test/dent/b.png",
        "ground_truth/dent/a.1_mask.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = [(item.defective, bool(item.masks)) for item in labelled_set(tmp_path)]
    assert found == [(True, True), (True, False), (False, False)]
    (tmp_path / "test" / "loose.png").touch()
    with pytest.raises(BadFolder, match=r"loose\.png has no label"):
        labelled_set(tmp_path)

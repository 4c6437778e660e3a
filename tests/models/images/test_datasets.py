"""Folders as people name and fill them."""

import numpy as np
import pytest
from PIL import Image

from models.errors import BadFolder
from models.images.datasets import defect_pixels, good_images, labelled_set


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


PAIRS = [
    ("ok", "ng"),
    ("OK", "NOK"),
    ("ok", "ko"),
    ("normal", "abnormal"),
    ("Normal", "Anomaly"),
    ("good", "scratch"),
    ("Good parts", "not_good"),
    ("ok_front", "def_front"),
    ("0.pass", "1.fail"),
    ("defect-free", "defects"),
    ("NonDefective", "Defective"),
    ("line 2/2027/ok", "line 2/2027/ng"),
]


@pytest.mark.parametrize(("good", "bad"), PAIRS)
def test_a_folder_with_defects_is_refused_and_the_right_one_named(tmp_path, good, bad):
    tree(tmp_path, f"{good}/a.png", f"{bad}/b.png")
    with pytest.raises(BadFolder, match="may hold defects") as refusal:
        good_images(tmp_path)
    assert str(refusal.value).endswith(f"fit on {tmp_path / good}")
    assert good_images(tmp_path / good) == [tmp_path / good / "a.png"]


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["a.png", "rejects/b.png"], "good parts alone"),
        (["train/a.png", "test/b.png"], "train"),
        (["train/good/a.png", "test/good/b.png", "test/dent/c.png"], "train/good"),
    ],
)
def test_other_layouts_with_defects_are_refused(tmp_path, names, advice):
    with pytest.raises(BadFolder, match=f"{advice}$"):
        good_images(tree(tmp_path, *names))


def test_folders_of_shifts_and_variants_are_all_good(tmp_path):
    folders = ["day", "night", "normal_light", "first_pass", "default", "false-rejects/late"]
    assert len(good_images(tree(tmp_path, *(f"{name}/a.png" for name in folders)))) == 6


@pytest.mark.parametrize(("good", "bad"), PAIRS)
def test_good_test_images_are_known_by_the_usual_names(tmp_path, good, bad):
    items = labelled_set(tree(tmp_path, f"test/{good}/a.png", f"test/{bad}/b.png"))
    assert {item.file.name: item.defective for item in items} == {"a.png": False, "b.png": True}


@pytest.mark.parametrize(
    "masks",
    [
        ["ground_truth/dent/B_mask.png"],
        ["ground_truth/dent/B.png"],
        ["masks/dent/b_GT.bmp"],
        ["test/dent/B_mask.png"],
        ["test/dent/B.JPG_mask.png"],
        ["test/dent/masks/B.png"],
        ["ground_truth/dent/B/000.png", "ground_truth/dent/B/001.png"],
    ],
    ids=str,
)
def test_masks_are_found_and_never_taken_for_parts(tmp_path, masks):
    images = ["test/dent/B.JPG", "test/dent/face_mask.png", "test/good/B.JPG"]
    items = labelled_set(tree(tmp_path, *images, *masks))
    assert [item.file for item in items] == [tmp_path / name for name in images]
    assert [item.masks for item in items] == [tuple(tmp_path / name for name in masks), (), ()]


def test_masks_that_fit_no_image_are_named(tmp_path):
    with pytest.raises(BadFolder, match=r"mask-of-b\.png belongs to no test image"):
        labelled_set(tree(tmp_path, "test/dent/b.png", "ground_truth/dent/mask-of-b.png"))


def test_the_masks_of_one_image_are_joined(tmp_path):
    files = [tmp_path / "0.png", tmp_path / "1.png"]
    for offset, file in enumerate(files):
        Image.fromarray(np.eye(9, k=3 * offset, dtype=bool)).save(file)
    assert defect_pixels(files, (9, 9)).sum() == 9 + 6
    with pytest.raises(BadFolder, match=r"0\.png: it is not the size"):
        defect_pixels(files, (9, 8))

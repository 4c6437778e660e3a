"""Fitting as a whole, on the tiny backbone."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from models.errors import BadFolder, UnreadableImage
from models.images.datasets import image_files
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.synthetic import flange
from models.images.tiling import Tiling
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.training import feature_learner, sampling
from models.training import fit as fitting
from tests.support import (
    DATA,
    TINY,
    decode,
    encode,
    fit_tiny,
    good,
    needs_data,
    stained,
    write_images,
)


@pytest.mark.usefixtures("few_copies")
def test_the_same_seed_gives_the_same_model(good_files, tiny_backbone):
    first, again, other = (fit_tiny(good_files[:6], tiny_backbone, seed=s).model for s in (0, 0, 1))
    assert first.spec == again.spec != other.spec
    assert all(torch.equal(tensor, again.weights[name]) for name, tensor in first.weights.items())


def test_unseen_good_parts_are_rejected_at_about_the_chosen_rate(tmp_path, tiny_backbone):
    files = write_images(tmp_path, map(flange, range(120)), ".jpg")
    images, results = [good(seed) for seed in range(200)], []
    for seed in range(3):  # The mean p-value of one fit varies by about 0.05 with the seed.
        inspector = Inspector(fit_tiny(files, tiny_backbone, Rules(0.1), seed=seed).model, "cpu")
        results += map(inspector.inspect, images)
    assert 0.03 <= np.mean([result.verdict != "pass" for result in results]) <= 0.17
    assert 0.4 < np.mean([result.p_value for result in results]) < 0.65


@pytest.mark.usefixtures("few_copies")
def test_each_image_is_calibrated_by_heads_that_never_saw_it(
    good_files, tiny_backbone, monkeypatch
):
    seen, scored = [], []
    learner = feature_learner.FeatureLearner
    train, held_out = learner.train, fitting.evidence.HeldOut.of
    monkeypatch.setattr(learner, "train", lambda *a: seen.append(a[1]) or train(*a))
    monkeypatch.setattr(
        fitting.evidence.HeldOut,
        "of",
        lambda image, *a: scored.append((image, bool(seen[-1][image]))) or held_out(image, *a),
    )
    fit_tiny(good_files[:10], tiny_backbone)
    assert set(scored) == {(image, False) for image in range(10)}
    assert seen[-1].all()


@pytest.mark.usefixtures("few_copies")
def test_copies_do_not_flatter_the_calibration(tmp_path, good_files, tiny_backbone):
    for index, file in enumerate(good_files[:16]):
        shutil.copy(file, tmp_path / f"{index}.jpg")
        shutil.copy(file, tmp_path / f"{index} - Copy.jpg")
        Image.open(file).save(tmp_path / f"{index}.bmp")
        Image.open(file).save(tmp_path / f"{index} again.jpg", quality=80)
    fitted = fit_tiny(image_files(tmp_path), tiny_backbone)
    assert fitted.copies == 48
    assert len(fitted.model.spec.calibration.scores) == 16


@pytest.mark.usefixtures("few_copies")
def test_a_folder_as_people_keep_it(tmp_path, tiny_backbone):
    names = ["a.JPG", "Früh schicht/pièce 1.Png", "deep/er/b.TIFF", "c.bmp", "d.webp", "e.pgm"]
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(flange(seed)).resize((300 + 40 * seed, 320))
        (image.convert("L") if name == "e.pgm" else image).save(tmp_path / name)
    for stray in ("Thumbs.db", "._a.JPG", ".DS_Store", "notes.txt", "__MACOSX/c.bmp"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_bytes(b"\0\5\x16\7")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    model = fit_tiny(image_files(tmp_path), tiny_backbone).model
    assert set(model.evidence["names"].tobytes().decode().split("\0")) == set(names)


@pytest.mark.parametrize("content", [b"", b"text", good(0)[:3000]], ids=["empty", "text", "cut"])
def test_an_unreadable_image_is_named(tmp_path, good_files, tiny_backbone, content):
    (tmp_path / "broken.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=r"broken\.jpg"):
        fit_tiny([*good_files[:5], tmp_path / "broken.jpg"], tiny_backbone)


def test_too_few_different_images_are_refused(good_files, tiny_backbone):
    with pytest.raises(BadFolder, match="at least 4 different good images and found 2"):
        fit_tiny(good_files[:2] * 10, tiny_backbone)


@pytest.mark.usefixtures("few_copies")
def test_a_defect_among_the_good_images_is_named_and_left_out(tmp_path, good_files, tiny_backbone):
    (tmp_path / "oops.jpg").write_bytes(stained(0))
    fitted = fit_tiny([*good_files, tmp_path / "oops.jpg"], tiny_backbone)
    assert fitted.suspects == [tmp_path / "oops.jpg"]
    assert Inspector(fitted.model, "cpu").inspect(stained(1)).verdict == "reject"


@pytest.mark.usefixtures("few_copies")
def test_a_12_bit_camera_fits_like_its_8_bit_twin(tmp_path, tiny_backbone):
    greys = [flange(seed)[..., 1] for seed in range(6)]
    deep = [(grey * (4095 / 255)).round().astype(np.uint16) for grey in greys]
    plain = fit_tiny(write_images(tmp_path / "8", greys), tiny_backbone).model
    twin = fit_tiny(write_images(tmp_path / "12", deep), tiny_backbone).model
    assert twin.spec.levels == Levels(12)
    assert twin.spec.calibration == plain.spec.calibration
    inspector = Inspector(twin, "cpu")
    assert inspector.inspect(encode(deep[0])).score == inspector.inspect(encode(greys[0])).score


def test_the_sample_does_not_grow_with_images_or_tiles(good_files, tiny_backbone, monkeypatch):
    samples, take = [], feature_learner.sample
    monkeypatch.setattr(sampling, "PATCHES", 3000)
    monkeypatch.setattr(sampling, "GRIDS", 12)
    monkeypatch.setattr(
        feature_learner, "sample", lambda *a, **k: samples.append(take(*a, **k)) or samples[-1]
    )
    fit_tiny(good_files[:24], tiny_backbone, tiling=Tiling(patches=64, smallest_defect=6))
    ((sample, _),) = samples
    assert len(sample.patches.values) == 3000 and len(sample.grids.values) == 12
    assert len(sample.patches.images.unique()) == 24


@pytest.mark.usefixtures("few_copies")
def test_the_detail_head_maps_a_tiled_frame_at_twice_the_resolution(good_files, tiny_backbone):
    tiling = Tiling(patches=196, patch_size=28, tile_side=10, max_zoom=4)
    preset = replace(TINY, tiling=tiling, heads=replace(TINY.heads, detail_centres=200))
    model = fitting.fit(good_files[:8], preset, Rules(), backbone_weights=tiny_backbone).model
    result = Inspector(model, "cpu").inspect(stained(0))
    detail = result.output.arrays["detail"]
    assert (detail.shape, result.output.arrays["flaw"].shape) == ((28, 28), (14, 14))
    row, column = np.unravel_index(detail.argmax(), detail.shape)
    x, y = result.output.view.matrix((28, 28), (384, 384), (384, 384)) @ (column, row, 1)
    assert abs(x - 265) < 25 + 6 and abs(y - 125) < 25 + 6  # The stain, and half a patch.
    assert result.verdict == "reject" and result.mask.pixels()[125, 265]


def test_a_model_keeps_what_it_was_calibrated_on(tiny_model):
    evidence = tiny_model.evidence
    rows = [
        {h: evidence[f"score_{h}"][i] for h in tiny_model.spec.fusion.scales} for i in range(40)
    ]
    fused = [tiny_model.spec.fusion.fuse(row) for row in rows]
    assert fused == pytest.approx(tiny_model.spec.calibration.scores, abs=1e-3)
    assert evidence["looks"].shape == (40, 5)
    assert evidence["cells"].shape == (40, 64, 24)
    for record in tiny_model.records:
        assert tiny_model.spec.network.raw_scores(record.maps) == pytest.approx(record.scores)
    assert 16 <= len(evidence["image_rows"]) <= 25
    assert decode(evidence["image_0"].tobytes()).shape[2] == 3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pixels: pixels * 0, "too dark"),
        (lambda pixels: pixels // 8, "too dark"),
        (lambda pixels: cv2.add(pixels, (140,) * 3), "glare"),
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 12), "blurred"),
        (lambda pixels: pixels * 0 + 120, "blank"),
        (lambda pixels: pixels[:150], "wrong shape"),
        (lambda pixels: pixels[::24, ::24], "too small"),
        (lambda pixels: pixels[::4, ::4], "too small"),
    ],
)
def test_a_frame_that_cannot_be_judged_says_why(tiny_inspector, change, reason):
    result = tiny_inspector.inspect(encode(change(flange(500))))
    assert result.verdict == "uninspectable"
    assert reason in result.reason


def test_a_frame_of_the_wrong_shape_costs_one_tile(tiny_inspector):
    ribbon = encode(np.full((24, 60_000), 128, np.uint8))
    assert len(tiny_inspector.frame(Photo(ribbon))) == 1
    assert "wrong shape" in tiny_inspector.inspect(ribbon).reason


@needs_data
def test_every_valid_sample_file_can_be_fitted_on(tiny_backbone):
    files = image_files(DATA / "formats")
    assert len(files) == 181
    inspector = Inspector(fit_tiny(files, tiny_backbone).model, "cpu")
    assert all(np.isfinite(result.score) for result in inspector.inspect_files(files))

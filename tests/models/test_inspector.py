"""What a fitted model finds. Most of these need the pretrained backbone."""

import socket
from dataclasses import replace
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from loadtests.accuracy import DISTURBANCES, backbone_remembering
from models.analysis.evaluation import image_auroc
from models.detectors.base import frame_shares
from models.heads.training_set import Training
from models.images.datasets import image_files, labelled_set
from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import DEVICE_TOLERANCE, Inspector
from models.runners.base import inputs
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training import sampling
from models.training.fit import fit
from models.training.presets import PRESETS
from models.training.rounding import RoundingRunner
from tests.support import DATA, TINY, decode, encode, good, needs_data, stained, write_images

GREY = flange(700, scratched=True)[..., 1]


@pytest.fixture(scope="module")
def inspector(real_model):
    return Inspector(real_model, "cpu")


def strip(seed):
    """A long woven band."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:260, :1500]
    weave = 14 * np.sin(x / 2.5 + rng.uniform(0, 6)) + 14 * np.sin(y / 2.5 + rng.uniform(0, 6))
    return (140 + weave + rng.normal(0, 4, x.shape)).astype(np.uint8)


@pytest.fixture(scope="module")
def tiled(tmp_path_factory, features):
    files = write_images(tmp_path_factory.mktemp("strips"), map(strip, range(12)))
    fast = PRESETS["fast"]
    preset = replace(fast, tiling=replace(fast.tiling, smallest_defect=10), training=TINY.training)
    with backbone_remembering(features), patch.object(sampling, "DISTURBED_TILES", 48):
        return Inspector(fit(files, preset, Rules()).model, "cpu")


def test_good_parts_pass_and_scratched_ones_do_not(inspector):
    passed = [inspector.inspect(good(seed)).verdict == "pass" for seed in range(30)]
    assert sum(passed) >= 28
    for seed in range(900, 910):
        result = inspector.inspect(encode(flange(seed, scratched=True), "JPEG", quality=92))
        scratch = np.abs(flange(seed, scratched=True).astype(int) - flange(seed)).max(2) > 50
        assert result.verdict == "reject" and result.p_value < 0.01
        assert (result.mask.pixels()[scratch] > 0).mean() > 0.4
        assert (result.mask.pixels() > 0).mean() < 0.1


@pytest.mark.parametrize("change", DISTURBANCES.values(), ids=DISTURBANCES)
def test_ordinary_variation_passes_and_hides_no_scratch(inspector, change):
    def verdict(seed, scratched):
        pixels = decode(encode(flange(seed, scratched), "JPEG", quality=92))
        return inspector.inspect_pixels(change(pixels)).verdict

    assert [verdict(seed, False) for seed in range(1000, 1004)].count("pass") >= 3
    assert verdict(900, True) == "reject"


@needs_data
def test_the_default_finds_small_defects_on_real_screws_at_any_angle(features):
    """With few images and patches, to be quick."""
    root = DATA / "mvtec_screw"
    preset = replace(PRESETS["balanced"], budget=None, training=Training(vae_steps=100))
    with backbone_remembering(features):
        model = fit(image_files(root / "train")[::5], preset, Rules()).model
    items, inspector = labelled_set(root), Inspector(model, "cpu", exact=True)
    scores = [result.score for result in inspector.inspect_files([item.file for item in items])]
    assert image_auroc(scores, (item.defective for item in items)) > 0.93

    assert not model.spec.needs_float32
    inspector.runner = RoundingRunner(model)
    rounded = [result.score for result in inspector.inspect_files([i.file for i in items[::8]])]
    # `fit` keeps the tolerance at three times the usual error, so a rare frame may exceed it.
    assert np.isclose(rounded, scores[::8], DEVICE_TOLERANCE, DEVICE_TOLERANCE).mean() >= 0.95


def test_a_missing_hole_is_found(inspector):
    pixels = flange(800)
    cv2.circle(pixels, (320, 192), 20, pixels[150, 320].tolist(), -1)
    result = inspector.inspect(encode(pixels))
    assert result.verdict == "reject"
    assert result.mask.pixels()[192, 320]


def test_only_aligned_parts_are_also_judged_as_a_whole(inspector, tiled):
    assert "whole" not in tiled.spec.fusion.scales
    fusion = inspector.spec.fusion
    plain, swapped = flange(800), np.ascontiguousarray(flange(800)[..., ::-1])
    good_z, bad_z = (
        fusion.standardise(
            inspector.spec.network.raw_scores(inspector.inspect(encode(p)).output.arrays)
        )["whole"]
        for p in (plain, swapped)
    )
    assert good_z < inspector.threshold < bad_z


def test_tiles_add_up_to_one_class_token(tiled):
    frame = tiled.frame(Photo(encode(strip(0))))
    shares = [frame_shares(*inputs([frame.tile(n)])[1:]).sum() for n in range(len(frame))]
    assert len(shares) > 1 and sum(shares).item() == pytest.approx(1)


def test_a_score_does_not_depend_on_its_neighbours(inspector):
    images = [good(1), stained(2), encode(flange(3)[:300]), good(4)]
    frames = [inspector.frame(Photo(image)) for image in images]
    outputs = inspector.runner.run([frame.tile(0) for frame in frames])
    for image, frame, output in zip(images, frames, outputs, strict=True):
        frame.add(0, output)
        together = inspector.judge(frame.output(inspector.runner)).score
        assert together == pytest.approx(inspector.inspect(image).score, abs=1e-3)


def test_a_stored_model_is_whole_and_needs_no_network(real_model, inspector, tmp_path, monkeypatch):
    real_model.save(tmp_path)
    monkeypatch.delattr(socket, "socket")
    monkeypatch.setattr("models.backbones.downloads.Download.fetch", None)
    reloaded = Inspector(Model.load(tmp_path, "it"), "cpu")
    reloaded.self_test()
    assert reloaded.inspect(stained(0)).score == inspector.inspect(stained(0)).score
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(np.rot90(GREY), exif=exif)


@pytest.mark.parametrize(
    "twin",
    [
        lambda: encode(GREY),
        lambda: encode(GREY.astype(np.uint16) * 257),
        lambda: encode(Image.fromarray(GREY).convert("P")),
        lambda: encode(Image.fromarray(GREY).convert("RGBA")),
        lambda: encode(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
        rotated,
    ],
    ids=["grey", "16-bit", "palette", "alpha", "CMYK", "rotated"],
)
def test_a_file_scores_like_its_plain_twin(tiny_inspector, twin):
    plain = encode(Image.fromarray(GREY).convert("RGB"))
    assert tiny_inspector.inspect(twin()).score == tiny_inspector.inspect(plain).score


def test_a_jpeg_scores_like_a_png_of_its_pixels(inspector):
    jpeg = encode(cv2.resize(flange(701, scratched=True), (1000, 1000)), "JPEG", quality=92)
    png = encode(Photo(jpeg).decode())
    assert inspector.inspect(jpeg).score == pytest.approx(inspector.inspect(png).score, rel=0.03)


def test_small_defects_are_found_at_every_edge_corner_and_seam(tiled):
    plan = tiled.spec.tiling.plan(1500, 260)
    seams = [round(columns.own_start * 1500 / plan.columns) for _, columns in plan.places[1:]]
    assert seams
    assert tiled.inspect(encode(strip(99))).verdict == "pass"
    for x in (6, *seams, 1493):
        for y in (6, 130, 253):
            result = tiled.inspect(encode(cv2.circle(strip(99), (x, y), 5, 30, -1)))
            assert result.verdict == "reject", (x, y)
            left, top, width, height = result.mask.regions[0].box
            assert left <= x < left + width and top <= y < top + height, (x, y)
            assert max(width, height) < 90


def test_an_unfinished_frame_has_no_reading(tiled):
    frame = tiled.frame(Photo(encode(strip(0))))
    frame.add(0, tiled.runner.run([frame.tile(0)])[0])
    with pytest.raises(RuntimeError, match="not inspected"):
        frame.output(tiled.runner)


def test_numbers_that_are_not_finite_never_pass(tiny_model):
    name = "projection.bias"
    weights = tiny_model.weights | {name: tiny_model.weights[name] * torch.nan}
    with pytest.raises(FloatingPointError):
        Inspector(replace(tiny_model, weights=weights), "cpu").inspect(good(0))

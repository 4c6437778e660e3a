"""Drawn images, a tiny untrained backbone, and ways to talk to real processes."""

import io
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from loadtests.rig import program as find_program
from models.detectors.paper import PaperConfig
from models.heads.base import HeadsConfig
from models.heads.training_set import Training
from models.images.photo import Photo
from models.images.synthetic import flange
from models.images.tiling import Tiling
from models.inspector import Inspector
from models.scoring.rules import Rules, zones_from
from models.training.fit import fit
from models.training.paper_learner import Schedule
from models.training.presets import FeaturePreset, PaperPreset

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public image sets are absent")
MARKUP = "<img src=x onerror=alert(1)> it's.jpg"

TINY = FeaturePreset(
    "tiny",
    Tiling(patches=64, min_side=4),
    layers=(0, 1),
    heads=HeadsConfig(features=24, hidden=16, latent=6, directions=8, centres=200, layouts=16),
    training=Training(vae_steps=30, svdd_steps=5),
)
NARROW_PAPER = PaperPreset(
    network=PaperConfig(
        hidden=32, vae_channels=4, resnet_channels=4, svdd_widths=(8, 2), above_grain=True
    ),
    schedule=Schedule(6, 2, 2, batch=8),
)


def require(program):
    """The program's path. Without it the test is skipped, or in CI fails."""
    if path := find_program(program):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def encode(pixels, kind="PNG", **options):
    image, file = pixels, io.BytesIO()
    if isinstance(pixels, np.ndarray):
        image = Image.fromarray(pixels)
    image.save(file, kind, **options)
    return file.getvalue()


def decode(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def jpeg(pixels):
    return encode(pixels, "JPEG", quality=92)


def mosaic(rgb, pattern):
    """What a sensor with this Bayer pattern sees. Its name gives the first row's two colours."""
    cell = {"RG": "RGGB", "GR": "GRBG", "GB": "GBRG", "BG": "BGGR"}[pattern[-2:]]
    rows, columns = np.indices(rgb.shape[:2])
    channels = np.array(["RGB".index(colour) for colour in cell])[rows % 2 * 2 + columns % 2]
    return rgb[rows, columns, channels]


def good(seed):
    return jpeg(flange(1000 + seed))


def stained(seed):
    """A defect gross enough for the untrained backbone, at x 240 to 290 and y 100 to 150."""
    return marked(seed, "red")


def marked(seed, *kinds):
    """With a gross red mark at the top right, a blue one at the bottom left, or both."""
    pixels = flange(1000 + seed)
    if "red" in kinds:
        pixels[100:150, 240:290] = (200, 30, 30)
    if "blue" in kinds:
        pixels[250:300, 100:150] = (20, 40, 220)
    return jpeg(pixels)


def stamped(seed, scratched=False):
    """A harmless mark that the training images lacked, in the top left corner."""
    pixels, font = flange(seed, scratched), cv2.FONT_HERSHEY_SIMPLEX
    return jpeg(cv2.putText(pixels, "B7", (20 + seed % 3, 45), font, 1, (230,) * 3, 2))


def zone_rules(box, size=(384, 384), **rules):
    mask = np.zeros(size[::-1], np.uint8)
    mask[box] = 255
    return Rules(ignore=zones_from(Photo(encode(mask)), size), **rules)


def verdicts(model, images):
    inspector = Inspector(model, "cpu")
    return [inspector.inspect(image).verdict for image in images]


def write_images(folder, images, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for index, pixels in enumerate(images):
        files.append(folder / f"{index:03}{suffix}")
        Image.fromarray(pixels).save(files[-1], compress_level=1, quality=92)
    return files


def write_tiny_backbone(file, width=16, depth=12):
    """Random weights, named as in timm's DINOv2."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, scale=0.02):
        return scale * torch.randn(*shape, generator=generator)

    weights = {
        "cls_token": normal(1, 1, width),
        "reg_token": normal(1, 4, width),
        "pos_embed": normal(1, 37 * 37, width),
        # With a share of a patch's mean colour, so that a stain stands well clear of the threshold.
        "patch_embed.proj.weight": normal(width, 3, 14, 14) + normal(width, 3, 1, 1, scale=0.003),
        "patch_embed.proj.bias": normal(width, scale=0.5),
    }
    layers = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
    for block in (f"blocks.{index}" for index in range(depth)):
        for name, (outputs, inputs) in layers.items():
            weights[f"{block}.{name}.weight"] = normal(outputs * width, inputs * width, scale=0.1)
            weights[f"{block}.{name}.bias"] = normal(outputs * width)
        for n in (1, 2):
            weights[f"{block}.norm{n}.weight"] = 1 + normal(width)
            weights[f"{block}.norm{n}.bias"] = normal(width)
            weights[f"{block}.ls{n}.gamma"] = 0.3 + normal(width)
    save_file(weights, file)
    return file


def fit_tiny(files, backbone, rules=None, tiling=TINY.tiling, device="cpu", **options):
    preset = replace(TINY, tiling=tiling)
    return fit(files, preset, rules or Rules(), backbone_weights=backbone, device=device, **options)


def tiled_tiny():
    """Cuts a flange into four tiles."""
    return replace(TINY.tiling, patches=144, tile_side=8)


def gyroscan(*arguments, home, check=True, env=None):
    """Runs the command as a process of its own."""
    command = [sys.executable, "-P", "-m", "service.cli", *map(str, arguments)]
    environment = {**os.environ, "BENTOML_HOME": str(home), **(env or {})}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def verdict(server, image, part_id=None):
    headers = {"X-Part-Id": part_id} if part_id else {}
    return server.client.post("/score", content=image, headers=headers).json()["verdict"]


def inspected(server, count=None, **filters):
    """The history's records. With a `count`, waits until there are that many."""

    def records():
        reply = server.client.get("/inspections", params=filters | {"limit": 1000})
        return reply.raise_for_status().json()["inspections"]

    eventually(lambda: count in (None, len(records())))
    return records()


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.05)
    return value


def tissue(seed, shape, grain):
    """Pink noise of one mean and spread, whatever its grain."""
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), grain)
    return ((170, 110, 160) + 25 * noise[..., None] / noise.std()).clip(0, 255).astype(np.uint8)


def two_tissues(seed):
    """Pixels and labels: fine tissue, coarse tissue, and glass."""
    truth = np.repeat([1, 2, 0], [240, 240, 120])[None].repeat(300, 0)
    kinds = [np.uint8(240), tissue(seed, truth.shape, 0.7), tissue(seed, truth.shape, 3)]
    return np.choose(truth[..., None], kinds), truth

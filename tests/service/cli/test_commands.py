import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from loadtests.rig import workers
from models.images.photo import Photo
from models.images.raw import PixelFormat, Raw
from models.images.synthetic import flange
from models.inspector import Inspector
from models.storage import checkpoint
from service.launch import free_port, served
from tests.support import (
    ROOT,
    decode,
    encode,
    good,
    gyroscan,
    mosaic,
    require,
    stained,
    write_images,
)


@pytest.fixture
def labelled(tmp_path):
    root, truth = tmp_path / "set", np.zeros((384, 384), np.uint8)
    truth[100:150, 240:290] = 255
    for folder in ("train/good", "test/good", "test/stain", "ground_truth/stain"):
        (root / folder).mkdir(parents=True)
    for seed in range(3):
        (root / f"test/good/{seed}.jpg").write_bytes(good(seed))
        (root / f"test/stain/{seed}.JPG").write_bytes(stained(seed))
        Image.fromarray(truth).save(root / f"ground_truth/stain/{seed}_mask.png")
    Image.new("L", (384, 384)).save(root / "test/good/unlit.png")
    return root


def test_help_loads_neither_torch_nor_bentoml():
    command = [sys.executable, "-X", "importtime", "-m", "service.cli", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "--false-reject-rate" in done.stdout and "typer" in done.stderr
    assert "torch" not in done.stderr and "bentoml" not in done.stderr


def test_a_second_fit_waits_for_activation(run, good_files, tiny_backbone, tmp_path):
    for file in good_files[:8]:
        shutil.copy(file, tmp_path)
    arguments = "--name", "flange", "--preset", "fast", "--trunk-weights", tiny_backbone
    output, error = run("fit", tmp_path, *arguments)
    assert error is None and "8 images can promise only 11.1%" in output
    assert f"remove it and fit again:\n  {tmp_path}" in output
    first, second = json.loads(run("models", "list", "--json")[0])
    assert (first["active"], second["active"], second["preset"]) == (True, False, "fast")
    assert f"gyroscan models activate flange:{second['version']}" in output
    assert run("models", "activate", "flange:latest")[1] is None
    assert f"* flange:{second['version']}" in run("models", "list")[0]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], "Found the part. It may lie turned by up to"),
        (
            ["--region", "all", "--max-ms", "60000"],
            "inspected.\nResolution: 14 x 14",
        ),
        (["--region", "10,20,150,50"], "Only the region of 150 x 50 px"),
    ],
)
def test_fit_says_what_it_inspects(run, good_files, tiny_backbone, tmp_path, options, said):
    (folder := tmp_path / "good").mkdir()
    for file in good_files[:4]:
        Image.open(file).reduce(2).save(folder / file.name)
    arguments = "--name", "new", "--preset", "fast", "--trunk-weights", tiny_backbone
    output, error = run("fit", folder, *arguments, *options)
    assert error is None and said in output and "px may be missed" in output


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--region", "1,2,3"], "four whole numbers"),
        (["--max-ms", "20", "--smallest-defect", "5"], "cannot go with"),
        (["--max-ms", "20", "--preset", "paper"], "cannot go with"),
    ],
)
def test_fit_refuses_options_that_make_no_sense(run, good_files, options, said):
    assert said in run("fit", good_files[0].parent, "--name", "new", *options)[1]


def test_a_model_of_bayer_files_inspects_raw_frames_and_a_new_fit_keeps_the_pattern(
    run, store, tiny_backbone, tmp_path
):
    def frame(pixels):
        return mosaic(pixels, "BayerGB").astype(np.uint16) * 16

    write_images(tmp_path / "bayer", (frame(flange(seed)) for seed in range(12)))
    fit = "fit", tmp_path / "bayer", "--name", "bayer", "--preset", "fast"
    for options in (["--pixel-format", "BayerGB12"], []):
        said, error = run(*fit, "--trunk-weights", tiny_backbone, *options)
        assert not error and "BayerGB mosaics" in said and "12-bit camera" in said
    inspector = Inspector(store.find("bayer").load(), "cpu")
    for image, verdict in ((good(0), "pass"), (stained(0), "reject")):
        pixels, raw = frame(decode(image)), Raw(384, 384, PixelFormat.parse("BayerGB12"))
        output = inspector.frame(Photo(pixels.tobytes(), raw=raw)).read(inspector.runner)
        as_raw, as_file = inspector.judge(output), inspector.inspect(encode(pixels))
        assert (as_raw.verdict, as_raw.score) == (verdict, as_file.score)


def test_the_reply_gives_the_pose(server):
    pose = server.client.post("/score", content=good(0)).json()["pose"]
    assert (pose["x"], pose["y"], pose["angle"]) == pytest.approx((192, 192, 0), abs=7)
    radii = np.hypot(*(np.array(pose["outline"]) - (pose["x"], pose["y"])).T)
    assert radii == pytest.approx(160, abs=5)


def test_score_prints_what_the_service_replies(shared_home, server, labelled):
    (labelled / "test" / "good" / "cut.jpg").write_bytes(good(0)[:2000])
    done = gyroscan("score", "flange", labelled / "test", "--json", home=shared_home, check=False)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(lines) == 8 and done.returncode == 1 and "cut.jpg" in done.stderr
    for line in lines:
        reply = server.client.post("/score", content=Path(line.pop("file")).read_bytes()).json()
        assert line.keys() == reply.keys()
        if "error" not in line:
            assert (line["verdict"], line["model"]) == (reply["verdict"], reply["model"])
            assert line["score"] == pytest.approx(reply["score"], rel=1e-3, abs=1e-3)


def test_evaluate_counts_every_good_image_that_did_not_pass(run, labelled, tiny_inspector):
    metrics = json.loads(run("evaluate", "flange", labelled, "--json")[0])
    assert (metrics["images"], metrics["recall"], metrics["false_reject_rate"]) == (7, 1, 0.25)
    assert (metrics["precision"], metrics["f1"]) == pytest.approx((3 / 4, 6 / 7))

    files = sorted(labelled.glob("test/*/*"))
    results = [tiny_inspector.inspect(file.read_bytes()) for file in files]
    bad = np.array([file.parent.name == "stain" for file in files])
    stain = np.asarray(Image.open(labelled / "ground_truth" / "stain" / "0_mask.png")) > 0
    truth = bad[:, None, None] & stain
    heat, marked = (
        np.stack([r.mask.heat() for r in results]),
        np.stack([r.mask.pixels() > 0 for r in results]),
    )
    false, found, _ = roc_curve(truth.ravel(), heat.ravel())
    expected = {
        "image_auroc": roc_auc_score(bad, [result.score for result in results]),
        "pixel_auroc": roc_auc_score(truth.ravel(), heat.ravel()),
        "pixel_ap": average_precision_score(truth.ravel(), heat.ravel()),
        "iou": (marked & truth).sum() / (marked | truth).sum(),
        # All defects have one size here, so the overlap of each is the rate of true positives.
        "aupro": np.interp(np.linspace(0, 0.3, 3000), false, found).mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-3)
    shutil.rmtree(labelled / "ground_truth")
    assert "pixel_auroc        undefined" in run("evaluate", "flange", labelled)[0]


def test_rules_make_a_version_without_a_fit(run, store, labelled):
    image = labelled / "test" / "stain" / "0.JPG"
    assert run("rules", "flange", "--threshold", "1e6")[1] is None
    assert run("score", "flange", image)[0].startswith("reject")
    assert run("score", "flange:latest", image)[0].startswith("pass")
    assert "about 20% of good parts" in run("rules", "flange:latest", "--false-reject-rate", 0.2)[0]
    assert len({version.load().fingerprint for version in store.versions("flange")}) == 1


def test_export_and_import(run, tmp_path, monkeypatch, labelled):
    before = run("score", "flange", labelled / "test", "--json")
    assert run("models", "export", "flange", tmp_path / "flange.bentomodel")[1] is None
    monkeypatch.setenv("BENTOML_HOME", str(tmp_path / "other"))
    assert "which is active" in run("models", "import", tmp_path / "flange.bentomodel")[0]
    assert run("score", "flange", labelled / "test", "--json") == before


def test_a_path_that_ends_in_a_slash_is_a_folder(run, store, tmp_path):
    assert run("models", "export", "flange", f"{tmp_path}/new/exports/")[1] is None
    (file,) = (tmp_path / "new" / "exports").iterdir()
    assert file.name == f"flange-{store.find('flange').version}.zip"


def test_mistakes_get_a_message(run, store, labelled, tiny_model, monkeypatch):
    damaged = store.add("flange", tiny_model)
    store.activate(store.find("flange"))
    (damaged.folder / checkpoint.WEIGHTS).unlink()
    folder = labelled / "test" / "good"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (("fit", labelled / "none", "--name", "a"), "does not exist"),
            (("fit", labelled / "train", "--name", "a"), "holds no images"),
            (("fit", labelled, "--name", "a"), "may hold defects"),
            (("fit", labelled / "test", "--name", "My Part"), "lower-case"),
            (("fit", folder, "--name", "a", "--false-reject-rate", 5), "a fraction"),
            (("score", "cap", folder), "no model named cap. Models: flange"),
            (("evaluate", "flange", folder), "no test folder"),
            (("rules", "flange", "--threshold", "nan"), "finite"),
            (("rules", "flange", "--least-area", 384**2 + 1), "at most 22,118 pixels"),
            (("models", "activate", "flange"), "say which version"),
            (("models", "activate", damaged), f"{damaged} is damaged"),
            (("models", "import", folder / "0.jpg"), "not a whole export"),
            (("serve", "--port", taken.getsockname()[1]), "cannot listen"),
        ]:
            assert message in str(run(*arguments)[1])
    assert not store.is_active(damaged)
    monkeypatch.setenv("GYROSCAN_REDIS_URL", "mysql://user:pa55@db")
    error = run("score", "flange", folder)[1]
    assert "GYROSCAN_REDIS_URL" in error and "pa55" not in error


def test_serve_without_models_says_so(tmp_path):
    done = gyroscan("serve", "--port", free_port(), home=tmp_path, check=False)
    assert done.returncode == 1 and "holds no models" in done.stderr


def test_installed_it_works_in_a_folder_with_its_own_packages(good_files, tiny_backbone, tmp_path):
    source, target, folder = tmp_path / "source", tmp_path / "installed", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    for step in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm t"):
        subprocess.run([require("git"), *step.split()], cwd=source, check=True)
    pip, from_git = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "from-git"
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    for package, place in ((wheel, target), (f"git+{source.as_uri()}", from_git)):
        install = "install", "--no-deps", "--no-compile", "--target", place, package
        subprocess.run([*pip, *install], check=True)

    def files(place):
        found = (file for top in ("models", "service") for file in (place / top).rglob("*.*"))
        return {file.relative_to(place): file.read_bytes() for file in found}

    assert files(target) == files(from_git) and (from_git / "bin" / "gyroscan").exists()

    (target / "pyproject.toml").write_text('[tool.poetry]\nname = "left-by-another-package"')
    (folder / "models").mkdir(parents=True)
    for name in ("service.py", "models/__init__.py"):
        (folder / name).write_text("raise SystemExit('the wrong package was imported')")
    for file in good_files[:6]:
        shutil.copy(file, folder)
    command, env = target / "bin" / "gyroscan", {"PYTHONPATH": str(target), "BENTOML_HOME": "home"}
    fit = [command, "fit", ".", "--name", "a", "--preset", "fast", "--trunk-weights", tiny_backbone]
    subprocess.run(fit, cwd=folder, env=os.environ | env, check=True)
    with served([], tmp_path / "log", env, [command, "serve"], folder) as server:
        assert server.client.post("/score", content=stained(0)).json()["verdict"] == "reject"
        assert workers(server)[0].cwd() == str(target)

"""No command loses an earlier one's work: rules and lessons add up, and outlive a new fit."""

import pytest
from PIL import Image

from models.images.synthetic import flange
from models.scoring.rules import Rules
from tests.support import marked, stained, write_images


@pytest.fixture
def defect(tmp_path):
    (tmp_path / "stain.jpg").write_bytes(stained(0))
    mask = Image.new("L", (384, 384))
    mask.paste(255, (240, 100, 290, 150))
    mask.save(tmp_path / "stain_mask.PNG")
    return tmp_path / "stain.jpg"


@pytest.fixture
def refit(run, store, tiny_backbone, tmp_path):
    def fit(change, *options):
        folder = write_images(tmp_path / "new", (change(flange(n)) for n in range(12)))[0].parent
        arguments = "--name", "flange", "--preset", "fast", "--trunk-weights", tiny_backbone
        output, error = run("fit", folder, *arguments, *options)
        assert error is None
        return output, store.find("flange:latest").load()

    return fit


def test_changes_that_wait_add_up(run, store, defect):
    active = store.find("flange")
    run("rules", "flange", "--mm-per-pixel", 0.2)
    assert f"name {active}" in run("teach", "flange", "--bad", defect)[0]
    run("rules", "flange", "--least-area", 9)
    model = store.find("flange:latest").load()
    assert (model.spec.rules.mm_per_pixel, model.spec.rules.least_area) == (0.2, 9)
    assert [(one.name, one.mask.sum()) for one in model.lessons] == [("stain.jpg", 2500)]
    run("rules", active, "--least-area", 5)
    assert store.find("flange:latest").load().spec.rules.mm_per_pixel is None
    assert store.find("flange") == active


def test_no_rule_lets_a_taught_defect_pass(run, store, defect):
    run("teach", "flange", "--bad", defect)
    zone = defect.with_name("zone.png")
    Image.fromarray(flange(0)[..., 0] > 0).crop((-200, 0, 184, 384)).save(zone)
    for rule in (("--threshold", 1e6), ("--ignore", zone)):
        assert "the known defect stain.jpg would pass" in run("rules", "flange", *rule)[1]
    assert len(store.versions("flange")) == 2


def test_kinds_are_named_after_or_before_their_images(run, store, tmp_path):
    for kind in ("red", "blue"):
        (tmp_path / f"{kind}.jpg").write_bytes(marked(0, kind))
    for words in (
        "--bad red.jpg --kind rust --bad blue.jpg --kind=ink",
        "--kind rust --bad red.jpg --kind ink --bad blue.jpg",
    ):
        assert run("teach", store.find("flange"), *words.split())[1] is None
        lines = run("score", "flange:latest", "red.jpg", "blue.jpg")[0].splitlines()
        assert [line.split()[-1] for line in lines] == ["(rust)", "(ink)"]
    for words in (
        "--good red.jpg --kind rust",
        "--bad red.jpg --kind rust --kind ink",
        "--bad red.jpg --kind rust blue.jpg --kind ink",
    ):
        assert "its own --bad" in run("teach", "flange", *words.split())[1]


def test_a_new_fit_keeps_rules_and_lessons(run, refit, defect):
    run("teach", "flange", "--bad", defect)
    run("rules", "flange", "--least-area", 40, "--mm-per-pixel", 0.2, "--allow-repeats")
    output, model = refit(lambda pixels: pixels)
    assert model.spec.rules == Rules(0.0005, least_area=40, mm_per_pixel=0.2, allow_repeats=True)
    assert "Kept the rules" in output and [one.name for one in model.lessons] == ["stain.jpg"]

    _, model = refit(lambda pixels: pixels.repeat(2, 0).repeat(2, 1), "--false-reject-rate", 0.02)
    assert model.spec.rules == Rules(0.02, least_area=160, mm_per_pixel=0.1, allow_repeats=True)

    output, model = refit(lambda pixels: pixels[:200])
    assert model.spec.rules == Rules(0.02, allow_repeats=True)
    assert "another shape" in output and "lessons are not kept" in output

    assert refit(lambda pixels: pixels, "--fresh")[1].spec.rules == Rules()

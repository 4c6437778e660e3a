"""The commands with which an engineer decides: evaluate, rules, score, compare and models."""

import csv
import json

import pytest
from PIL import Image

from models.images.synthetic import flange
from tests.support import decode, encode, good, stained

FORMULA = "=SUM(1,2) ä.jpg"


def faint(seed):
    pixels = flange(2000 + seed)
    pixels[100:150, 240:290, 0] += 10
    return encode(pixels)


@pytest.fixture
def parts(tmp_path):
    images = {f"good/{n}.jpg": good(n) for n in range(6)} | {"good/dirty.jpg": stained(9)}
    images |= {f"stain/{n}.jpg": stained(n) for n in range(3)}
    images |= {f"tint/deep/{n}.png": faint(n) for n in range(4)}
    for name, image in images.items():
        (tmp_path / "set" / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / "test" / name).write_bytes(image)
    return tmp_path / "set"


def evaluated(run, parts, name="flange:latest"):
    return json.loads(run("evaluate", name, parts, "--json")[0])


def test_evaluate_shows_each_kind_and_every_mistake_but_no_lesson(run, parts):
    found = evaluated(run, parts)
    counts = {name: (kind["not_passed"], kind["images"]) for name, kind in found["kinds"].items()}
    assert list(counts.items()) == [("tint/deep", (0, 4)), ("stain", (3, 3)), ("good", (1, 7))]
    wrong = [*sorted(parts.glob("test/tint/deep/*")), parts / "test/good/dirty.jpg"]
    assert {row["file"] for row in found["mistakes"]} == set(map(str, wrong))
    text = run("evaluate", "flange", parts)[0]
    assert "0 of 4, 0.0% (0.0% to 60.2%)" in text and all(str(file) in text for file in wrong)

    run("teach", "flange", "--bad", parts / "test/stain/0.jpg")
    assert evaluated(run, parts)["kinds"]["stain"]["images"] == 2


def test_rules_choose_the_threshold_from_the_cost_of_an_escape(run, store, parts):
    table = run("rules", "flange", "--labelled", parts)[0]
    assert "3 of 7, 42.9% (9.9% to 81.6%)" in table and "7 of 7" in table
    assert "Nothing was changed" in table and len(store.versions("flange")) == 1

    assert "chosen" in run("rules", "flange", "--labelled", parts, "--escape-cost", 1000)[0]
    assert evaluated(run, parts)["recall"] == 1
    run("rules", "flange", "--labelled", parts, "--escape-cost", 0.01)
    assert evaluated(run, parts)["false_reject_rate"] == 0
    for wrong in (["--escape-cost", 5], ["--labelled", parts, "--escape-cost", "nan"]):
        assert "--escape-cost is a number" in run("rules", "flange", *wrong)[1]


def test_score_writes_a_table_and_overlays(run, parts, tmp_path):
    (parts / "test" / "cut.jpg").write_bytes(good(0)[:2000])
    (tmp_path / FORMULA).write_bytes(good(0))
    out = tmp_path / "out"
    error = run("score", "flange", "set", FORMULA, "--csv", out / "a.csv", "--overlays", out)[1]
    assert "1 of 16 files were not inspected" in error
    with (out / "a.csv").open(encoding="utf-8") as stream:
        rows = {row["file"]: row for row in csv.DictReader(stream)}
    verdicts = [rows[file]["verdict"] for file in ("set/test/cut.jpg", f"'{FORMULA}")]
    assert len(rows) == 16 and verdicts == ["error", "pass"]
    assert int(rows["set/test/stain/0.jpg"]["area"]) > 1000
    assert len(list(out.rglob("*_overlay.png"))) == 15
    overlay = decode((out / "set/test/stain/0.jpg_overlay.png").read_bytes())
    changed = (overlay != decode(stained(0))).any(2)
    assert changed[125, 265] and not changed[300, 100]
    assert "outside" in run("score", "flange", parts, "--overlays", parts / "marked")[1]


def test_versions_can_be_told_apart_and_compared(run, store, parts):
    first = store.find("flange")
    run("rules", "flange", "--threshold", 1e6, "--note", "for the\nnight shift")
    run("rules", "flange", "--mm-per-pixel", 0.2)
    lines = run("models", "list")[0].splitlines()
    assert lines[1].endswith("rules: threshold 1000000.0; for the night shift")
    assert lines[2].endswith("rules: mm-per-pixel 0.2")
    shown = json.loads(run("models", "show", "flange:latest", "--json")[0])
    assert (shown["threshold"], shown["rules"]["mm_per_pixel"], shown["active"]) == (
        1e6,
        0.2,
        False,
    )
    assert shown["parent"] == str(store.versions("flange")[1])
    assert "Found the part" in run("models", "show", "flange")[0]

    text = run("compare", first, "flange:latest", parts)[0]
    assert "4 of 14 verdicts differ. reject -> pass: 4." in text and "dirty.jpg" in text
    assert json.loads(run("compare", first, first, parts, "--json")[0])["differences"] == []


def test_teach_takes_a_place_and_shows_what_it_learnt(run, store, tmp_path):
    pixels = flange(3)
    pixels[100:140, 240:280], pixels[250:290, 110:150] = (200, 30, 30), (60, 60, 200)
    Image.fromarray(pixels).save(tmp_path / "two.png")
    for place, other in (((130, 270), (260, 120)), ((260, 120), (130, 270))):
        output, error = run("teach", "flange", "--bad", "two.png", "--at", "{},{}".format(*place))
        assert error is None and "flange-lessons/two.png_learnt.png" in output
        drawn = (
            decode((tmp_path / "flange-lessons/two.png_learnt.png").read_bytes()) != pixels
        ).any(2)
        here, there = (drawn[y - 50 : y + 50, x - 50 : x + 50].any() for x, y in (place, other))
        assert here and not there
    assert len(store.find("flange:latest").load().lessons) == 1
    for wrong, message in ((["--at", "900,1"], "outside"), (["--at", "left"], "X,Y")):
        assert message in run("teach", "flange", "--bad", "two.png", *wrong)[1]

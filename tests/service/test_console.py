"""The console, in Chromium."""

import json
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from models.images.synthetic import flange
from tests.support import MARKUP, decode, encode, fits_the_screen, good, inspected, marked, stained


def give_key(page, key="k3y"):
    expect(page.get_by_label("Key")).to_be_focused()
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")


def enter(page, station, view, model="named"):
    page.goto(f"{station.url}/#{view}")
    give_key(page)
    page.get_by_label("Model").select_option(model)


def drop(page, *paths):
    """As the desktop does it, so that a folder is a real one."""
    browser, place = page.context.new_cdp_session(page), {"x": 300, "y": 600}
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": step, "data": data, **place})


def drag(page, start, end):
    """In the pixels of the viewer's 384 px frame."""
    box = page.locator("#viewer image").bounding_box()
    points = [
        (box["x"] + x / 384 * box["width"], box["y"] + y / 384 * box["height"])
        for x, y in (start, end)
    ]
    page.mouse.move(*points[0])
    page.mouse.down()
    page.mouse.move(*points[1], steps=3)
    page.mouse.up()


def test_a_frame_waits_for_the_key_and_the_model_stays_chosen(page, station, tmp_path):
    (tmp_path / MARKUP).write_bytes(marked(30, "red"))
    enter(page, station, "try")
    page.reload()
    expect(page.get_by_role("status")).to_have_text("This service needs its key.")
    drop(page, tmp_path / MARKUP)
    expect(page.locator("#results .verdict")).to_have_text("waiting")
    give_key(page, "ключ")
    expect(page.get_by_role("status")).to_have_text("That key is wrong.")
    give_key(page)

    card = page.locator("details")
    expect(card.locator(".verdict")).to_have_text("reject")
    expect(page.get_by_label("Model")).to_have_value("named")
    expect(card.locator(".name")).to_have_text(MARKUP)
    expect(card.locator("tbody")).to_contain_text(re.compile("red.*mm²"))
    expect(card.locator(".legend")).to_be_visible()
    expect(card.locator(".heatmap")).to_have_js_property("naturalWidth", 384)
    assert fits_the_screen(page)
    line, env = card.locator("code").inner_text(), os.environ | {"GYROSCAN_API_KEY": "k3y"}
    reply = json.loads(subprocess.check_output(line, shell=True, cwd=tmp_path, env=env))
    assert "k3y" not in line and reply["verdict"] == "reject"
    assert reply["regions"][0]["mm"]["area"] == pytest.approx(reply["regions"][0]["area"] / 100)


def test_every_frame_of_a_folder_counts(page, server, tmp_path):
    images = [*map(stained, range(3)), encode(flange(0) // 20, "JPEG"), b"text", *[good(0)] * 52]
    for n, image in enumerate(images):
        (tmp_path / f"{n:02}.JPG").write_bytes(image)
    (tmp_path / "Thumbs.db").write_text("stray")
    page.goto(server.url)
    expect(page.get_by_label("Model")).to_have_value("flange")
    drop(page, tmp_path)
    tally = ["57 in all", "1 not inspected", "52 pass", "3 reject", "1 uninspectable"]
    expect(page.locator("#tally button")).to_have_text(tally)
    page.get_by_role("button", name="3 reject").click()
    expect(page.locator("details:visible .name")).to_have_text(["02.JPG", "01.JPG", "00.JPG"])
    page.get_by_role("link", name="Live").click()
    expect(page.get_by_text("This service keeps no history")).to_be_visible()


def test_a_failed_picture_leaves_the_verdict_as_it_is(page, server, tmp_path):
    (tmp_path / "part.jpg").write_bytes(stained(0))
    page.route("**/mask?*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.goto(server.url)
    page.locator("#files").set_input_files(tmp_path / "part.jpg")
    expect(page.locator("details .note")).to_contain_text("a proxy answered 502")
    expect(page.locator("details .verdict")).to_have_text("reject")
    expect(page.locator("details .summary")).to_contain_text("Score")


def test_the_live_view_follows_the_line_and_turns_grey_without_it(page, station):
    enter(page, station, "live/24")
    for image, verdict in ((good(40), "pass"), (marked(41, "blue"), "reject")):
        station.client.post("/score?model=named", content=image, headers={"X-Part-Id": MARKUP})
        expect(page.locator("#last .verdict")).to_have_text(verdict)
        expect(page.locator("#last image")).to_be_visible()
    expect(page.locator("#last .about")).to_have_text(f"blue · {MARKUP}")
    rejects = len(inspected(station, model="named", verdict="reject"))
    expect(page.locator("[data-count=reject]")).to_have_text(str(rejects))
    expect(page.locator("#places .place")).to_have_count(rejects)
    expect(page.locator("#scores circle[data-verdict=reject]")).to_have_count(rejects)
    expect(page.locator("#pareto")).to_contain_text("blue")
    expect(page.locator("#drift")).to_contain_text("focus")
    assert fits_the_screen(page)
    page.route("**/inspections/latest?*", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("The service does not answer.")
    expect(page.locator("#live")).to_have_class("stale")
    page.unroute_all()
    expect(page.get_by_role("status")).to_be_empty()


def rejects_in_the_gallery(page, station, lot, seed, kinds):
    for n, kind in enumerate(kinds):
        headers = {"X-Lot": lot, "X-Part-Id": f"{lot}-{n}"}
        station.client.post("/score?model=named", content=marked(seed + n, kind), headers=headers)
    inspected(station, len(kinds), lot=lot, with_image=True)
    enter(page, station, "history")
    page.get_by_label("Lot").fill(lot)
    page.keyboard.press("Enter")
    expect(page.locator(".card image")).to_have_count(len(kinds))


def test_one_key_marks_a_picture_and_a_drag_places_its_defect(page, station):
    rejects_in_the_gallery(page, station, "keys", 50, ["red"] * 3)
    page.locator(".card").first.click()
    for position, key in enumerate("g2b", 1):
        expect(page.locator("#position")).to_have_text(f"{position} of 3")
        if key == "2":
            drag(page, (290, 150), (240, 100))
        page.keyboard.press(key)
    expect(page.get_by_role("alert")).to_have_text("That was the last one.")
    fine, placed, bad = (one["review"] for one in inspected(station, lot="keys"))
    assert (fine["mark"], placed["kind"], bad) == (
        "good",
        "blue",
        {"mark": "bad", "kind": None, "box": None},
    )
    assert list(placed["box"].values()) == pytest.approx([240, 100, 50, 50], abs=2)
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".drawn")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".card .mark")).to_have_text(["✓ good", "✓ bad", "✓ bad"])
    page.get_by_label("Part", exact=True).fill("keys-1")
    page.keyboard.press("Enter")
    expect(page.locator(".card strong")).to_have_text(["keys-1"])
    assert fits_the_screen(page)
    station.client.delete(f"/inspections/{inspected(station, lot='keys')[0]['id']}/review")


def test_a_group_is_named_once_and_painted_zones_become_a_rule(page, station, run, store, tmp_path):
    rejects_in_the_gallery(page, station, "groups", 60, ["red", "blue", "red"])
    page.get_by_label("Group unmarked rejects").check()
    page.get_by_label("Kind of this group").first.fill("rust")
    page.keyboard.press("Enter")
    expect(page.get_by_text("2 alike, all marked")).to_be_visible()
    assert [one["kind"] for one in inspected(station, lot="groups")] == ["rust", "blue", "rust"]

    page.locator(".card").first.click()
    expect(page.locator("#position")).to_have_text("1 of 3")
    page.get_by_role("button", name="Paint zones").click()
    drag(page, (20, 20), (60, 20))
    for button in ("Save the mask", "Save the image"):
        with page.expect_download() as saved:
            page.get_by_role("button", name=button).click()
        saved.value.save_as(tmp_path / saved.value.suggested_filename)
    assert decode((tmp_path / "zones.png").read_bytes()).shape[:2] == (384, 384)
    _, *words = page.locator("#painting code").inner_text().replace("named", "flange").split()
    assert run(*words)[1] is None
    zones = store.find("flange:latest").load().spec.rules.zones
    assert zones[20, 40] == 1 and zones[80:].max() == 0


def test_the_docs_page_lists_the_routes(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/score", exact=True)).to_be_visible()

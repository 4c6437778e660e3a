"""The history of a running service: its routes, and the commands that work beside it."""

import csv
import io
import json
from datetime import UTC, datetime

import bentoml
import httpx
import pytest

from models.images.synthetic import flange
from tests.support import decode, encode, eventually, good, inspected, marked, stained


def test_a_frame_on_three_routes_is_one_record_with_its_bytes(station, tmp_path):
    image, headers = stained(0), {"X-Part-Id": "=Gehäuse 1".encode(), "X-Lot": b"three"}
    reply = station.client.post("/score?model=flange", content=image, headers=headers).json()
    station.client.post("/mask?model=flange", content=image)
    (tmp_path / "part.jpg").write_bytes(image)
    with bentoml.SyncHTTPClient(station.url, token="k3y") as client:
        client.embed(image=tmp_path / "part.jpg", model="flange")
        (tmp_path / "part.jpg").write_bytes(stained(1))
        client.score(image=tmp_path / "part.jpg", model="flange", lot="three")
    _, record = inspected(station, 2, lot="three", with_image=True)
    same = "verdict", "score", "threshold", "p_value", "scores", "regions", "model", "part_id"
    assert {key: record[key] for key in same} == {key: reply[key] for key in same}
    assert len([one for one in inspected(station) if one["hash"] == record["hash"]]) == 1
    assert station.client.get(f"/inspections/{record['id']}").json() == record
    assert station.client.get(f"/inspections/{record['id']}/image").content == image
    small = station.client.get(f"/inspections/{record['id']}/picture?side=96").content
    assert decode(small).shape == (96, 96, 3)
    table = station.client.get("/inspections?lot=three&format=csv").text
    assert [row["part_id"] for row in csv.DictReader(io.StringIO(table))] == ["", "'=Gehäuse 1"]


def test_failed_inspections_are_recorded_but_not_those_of_strangers(station):
    lot, page = {"X-Lot": "failed"}, b"<script>alert(1)</script>"
    stranger = httpx.post(f"{station.url}/score", content=good(0), headers=lot, trust_env=False)
    assert stranger.status_code == 401
    station.client.post("/score?model=flange", content=page, headers=lot)
    station.client.post("/score?model=lid", content=good(0), headers=lot)
    station.client.post("/mask?model=flange", content=encode(flange(0) // 20), headers=lot)
    inspected(station, 2, lot="failed", with_image=True)
    dark, unknown, text = inspected(station, 3, lot="failed")
    assert (dark["verdict"], unknown["code"], unknown["model"]) == (
        "uninspectable",
        "unknown_model",
        None,
    )
    assert (text["verdict"], text["code"], text["model"]["name"]) == (
        "error",
        "unreadable_image",
        "flange",
    )
    kept = station.client.get(f"/inspections/{text['id']}/image")
    assert kept.content == page and kept.headers["content-type"] == "application/octet-stream"
    assert station.client.get(f"/inspections/{unknown['id']}/image").status_code == 404


@pytest.mark.parametrize(
    ("request_line", "status"),
    [
        ("GET /inspections?verdict=fine", 400),
        ("GET /inspections?since=yesterday", 400),
        ("GET /inspections?since=0001-01-01T00:00:00", 400),
        ("GET /inspections?part=1", 400),
        ("GET /inspections?lot=%00", 400),
        ("GET /inspections?after=99999999999999999-999999999999999999", 200),
        ("GET /inspections/x/image", 400),
        ("GET /inspections/99999999999999999999", 400),
        ("GET /inspections/999999", 404),
        ("GET /inspections/summary?model=flange&since=9000-01-01", 200),
        ("PUT /inspections/1/review", 400),
    ],
)
def test_odd_requests_get_a_clear_answer_and_all_need_the_key(station, request_line, status):
    method, path = request_line.split()
    assert station.client.request(method, path).status_code == status
    assert httpx.request(method, station.url + path, trust_env=False).status_code == 401


def test_without_a_history_the_routes_say_so(server):
    assert server.client.get("/inspections").json()["error"]["code"] == "no_history"


def test_the_summary_and_the_latest_part(station):
    since = datetime.now(UTC).isoformat()
    for image in (marked(10, "red"), marked(11, "red"), marked(12, "blue"), good(13)):
        station.client.post("/score?model=named", content=image, headers={"X-Lot": "summary"})
    _, blue, *_ = inspected(station, 4, lot="summary")

    def get(route, **query):
        return station.client.get(
            f"/inspections/{route}", params={"model": "named", **query}
        ).json()

    shift = get("summary", since=since)
    assert shift["kinds"] == [{"kind": "red", "count": 2}, {"kind": "blue", "count": 1}]
    assert shift["counts"]["reject"] >= 3 and len(shift["places"]) == 3
    station.client.put(f"/inspections/{blue['id']}/review", json={"mark": "good"})
    assert get("summary", since=since)["kinds"] == [{"kind": "red", "count": 2}]
    station.client.delete(f"/inspections/{blue['id']}/review")
    assert [len(group) for group in get("groups", lot="summary")["groups"]] == [2, 1]
    eventually(lambda: (get("latest")["latest"] or {}).get("part", {}).get("verdict") == "pass")
    assert get("latest")["latest"]["picture"]


def test_from_marks_to_a_version_that_is_compared_before_it_is_used(station, run, store, tmp_path):
    raw = decode(marked(21, "blue"))
    posts = [("", marked(20, "red")), ("&width=384&height=384&pixel_format=RGB8", raw.tobytes())]
    for query, image in [*posts, ("", marked(22, "blue")), ("", b"text")]:
        station.client.post(f"/score?model=flange{query}", content=image, headers={"X-Lot": "loop"})
    text, _, blue, red = (one["id"] for one in inspected(station, 4, lot="loop", with_image=True))
    where = "--history", station.log.with_name("history")

    assert "no new marks" in run("teach", "flange", "--reviewed", *where)[0]
    assert "outside the image" in run("review", blue, "--bad", "--box", "380,0,9,9", *where)[1]
    assert "not 'unknown'" in run("review", blue, "--bad", "--kind", "Unknown", *where)[1]
    run("review", blue, text, "--bad", "--kind", "ink", "--box", "100,250,50,50", *where)
    assert "marked good" in run("review", red, "--good", *where)[0]
    assert len(run("history", "--lot", "loop", "--kind", "ink", *where)[0].splitlines()) == 2
    run("history", "--lot", "loop", "--csv", "loop.csv", "--images", "saved", *where)
    assert len((tmp_path / "loop.csv").read_text().splitlines()) == 5
    assert (decode((tmp_path / f"saved/{blue}.png").read_bytes()) == raw).all()
    assert run("history", "--lot", "loop", "--groups", *where)[0].startswith("Group 1: ")
    assert "holds no history" in run("history", "--history", tmp_path)[1]

    output, error = run("teach", "flange", "--reviewed", *where)
    assert not error and f"inspection {text} was not judged" in output and ", as ink" in output
    assert "no new marks" in run("teach", "flange", "--reviewed", *where)[0]
    found = json.loads(run("compare", "flange", "--json", "--limit", 1, *where)[0])
    assert (found["images"], found["marked"], found["wrong"]) == (3, 2, [1, 0])
    assert [(one["inspection"], one["verdicts"]) for one in found["differences"]] == [
        (red, ["reject", "pass"])
    ]
    assert store.find("flange") == store.versions("flange")[0]

    run("review", red, "--bad", *where)
    assert "was taught as good" in run("teach", "flange", "--reviewed", *where)[0]
    run("review", red, blue, text, "--clear", *where)

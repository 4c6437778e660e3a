"""The papers' commands, and their models in the service."""

import json

import nrrd
import numpy as np
import shapely.affinity
from PIL import Image

from loadtests.drawn_slides import write_slide
from service.launch import served
from tests.support import (
    DATA,
    NARROW_PAPER,
    decode,
    encode,
    good,
    needs_data,
    tissue,
    two_tissues,
    write_images,
)


def test_the_paper_preset_needs_no_backbone_and_draws_its_figures(
    run, good_files, tmp_path, monkeypatch
):
    monkeypatch.setattr("models.training.presets.PAPER", NARROW_PAPER)
    monkeypatch.setattr("models.backbones.downloads.Download.fetch", None)
    folder, arguments = good_files[0].parent, ("--name", "pixels", "--preset", "paper")
    assert "no unfinished fit" in run("fit", folder, *arguments, "--resume")[1]
    assert "one number, or three" in run("fit", folder, *arguments, "--epochs", "1,2")[1]
    assert "about 10% of good parts" in run("fit", folder, *arguments, "--epochs", "1")[0]
    assert "SVDD's own disc" in run("disc", "pixels", folder, "--out", tmp_path / "a.png")[0]
    assert "stored projection" in run("disc", "flange", folder, "--out", tmp_path / "b.png")[0]
    assert run("interpolate", "pixels", *good_files[:2], "--out", tmp_path / "c.png")[1] is None
    assert all(np.asarray(Image.open(tmp_path / f"{n}.png")).std() > 5 for n in "abc")
    assert run("rules", "pixels", "--localisation", "gradient")[1] is None
    assert "--preset paper" in run("rules", "flange", "--localisation", "gradient")[1]


def test_an_unfinished_paper_fit_is_discarded_only_on_request(run, store, good_files, monkeypatch):
    monkeypatch.setattr("models.training.presets.PAPER", NARROW_PAPER)
    saved = store.run_folder("pixels") / "SP-VAE.safetensors"
    saved.parent.mkdir(parents=True)
    saved.write_bytes(b"hours of work")
    fit = "fit", good_files[0].parent, "--name", "pixels", "--preset", "paper", "--epochs", 1
    assert "--resume, or --restart" in run(*fit)[1]
    assert "a fraction" in run(*fit, "--restart", "--false-reject-rate", 5)[1]
    assert saved.read_bytes() == b"hours of work"
    assert run(*fit, "--restart")[1] is None and not saved.parent.exists()


def test_slices_are_stacked_by_their_numbers(run, tmp_path):
    (folder := tmp_path / "slices").mkdir()
    for number in (1, 2, 10):  # The glass grows with the number.
        pixels = two_tissues(0)[0]
        pixels[:, 480 - 10 * number :] = 240
        Image.fromarray(pixels).save(folder / f"slice{number}.png")

    def tissue_left(*paths):
        out = tmp_path / "new" / "all.nrrd"
        assert run("segment", *paths, "--clusters", 2, "--paper", "--out", out)[1] is None
        return (nrrd.read(str(out))[0] > 0).sum((0, 1)).tolist()

    first, second, tenth = tissue_left(folder)
    assert first > second > tenth
    assert tissue_left(*sorted(folder.iterdir())) == [first, second, tenth]
    assert tissue_left(*(folder / f"slice{n}.png" for n in (10, 2, 1))) == [tenth, second, first]


def test_a_stored_segmenter_gives_a_volume_and_is_served(run, home, store, paper_model, tmp_path):
    slices = write_images(tmp_path / "slices", (two_tissues(seed)[0] for seed in range(3)))
    learn = "--clusters", 2, "--paper", "--name"
    assert run("segment", slices[1], "--out", tmp_path / "one.png", *learn, "gut")[1] is None
    assert (
        run("segment", tmp_path / "slices", "--model", "gut", "--out", tmp_path / "all.nrrd")[1]
        is None
    )
    labels, volume = (
        np.asarray(Image.open(tmp_path / "one.png")),
        nrrd.read(str(tmp_path / "all.nrrd"))[0],
    )
    assert volume.shape == (600, 300, 3) and set(np.unique(labels)) == {0, 1, 2}
    assert (labels == volume[..., 1].T).all() and (labels == volume[..., 2].T).mean() > 0.9
    assert "is a segmenter" in run("score", "gut", slices[0])[1]
    assert (
        "another kind"
        in run("segment", slices[1], "--out", tmp_path / "x.png", *learn, "flange")[1]
    )
    assert "2 clusters" in run("models", "list")[0]

    store.add("pixels", paper_model)
    with served(["gut", "pixels"], tmp_path / "log", {"BENTOML_HOME": str(home)}) as server:
        reply = server.client.post("/segment", files={"image": slices[1].read_bytes()})
        assert (decode(reply.content) == labels).all() and reply.headers["x-model"].startswith(
            "gut:"
        )
        assert server.client.post("/segment", content=b"text").status_code == 400
        assert server.client.post("/score?model=gut", content=good(0)).status_code == 404
        assert server.client.post("/segment", content=b"", headers={"Via": "x"}).status_code == 403
        marked = decode(good(0)).copy()
        marked[30:90, 10:70] = 255
        assert server.client.post("/score", content=encode(marked)).json()["verdict"] == "reject"
        assert decode(server.client.post("/mask", content=encode(marked)).content)[60, 40]
        assert len(server.client.post("/embed?of=svdd", content=good(0)).json()["embedding"]) == 2
        assert [m["clusters"] for m in server.client.get("/models").json()["models"]] == [2, None]


def test_a_slide_is_fitted_and_scored_into_regions(run, tiny_backbone, tmp_path, monkeypatch):
    kinds = np.stack([tissue(seed, (256, 256), 2) for seed in range(26)])
    kinds[25, 60:140, 100:180] = (20, 90, 40)
    normal, sick, out = tmp_path / "normal.svs", tmp_path / "sick.svs", tmp_path / "out"
    write_slide(normal, 16, kinds, lambda y, x: 5 * y + x if max(y, x) < 5 else -1)
    write_slide(sick, 16, kinds, lambda y, x: 25 if (y, x) == (9, 3) else x if y == 9 else -1)
    assert (
        "Wrote 25 tiles at 0.5 microns"
        in run("slide", "tiles", normal, "--out", tmp_path / "tiles")[0]
    )
    assert (np.asarray(Image.open(tmp_path / "tiles" / "1_normal_256_512.png")) == kinds[11]).all()
    assert (
        "Wrote 9 tiles at 1 microns" in run("slide", "tiles", normal, "--out", out, "--mpp", 1)[0]
    )
    assert (
        run(
            "slide",
            "fit",
            normal,
            "--name",
            "gut",
            "--preset",
            "fast",
            "--trunk-weights",
            tiny_backbone,
        )[1]
        is None
    )
    assert "15 pass, 1 reject" in run("slide", "score", "gut", sick, "--out", out)[0]

    (feature,) = json.loads((out / "sick.geojson").read_text())["features"]
    region = shapely.geometry.shape(feature["geometry"])
    assert region.is_valid and region.contains(shapely.Point(3 * 256 + 140, 9 * 256 + 100))
    assert region.area < 256**2 / 2
    assert feature["properties"]["classification"]["name"] == "Anomaly"
    heat = np.asarray(Image.open(out / "sick-heat.png"))
    assert (heat[:280] == 255).all() and (heat[290:318] != 255).any(2).all()

    # No format that states its scanned area is simple enough to write here.
    bounds = {"openslide.mpp-x": "0.5", "openslide.bounds-x": "700", "openslide.bounds-y": "2000"}
    with monkeypatch.context() as patch:
        patch.setattr("openslide.OpenSlide.properties", bounds)
        run("slide", "score", "gut", sick, "--out", out)
    (moved,) = json.loads((out / "sick.geojson").read_text())["features"]
    assert shapely.geometry.shape(moved["geometry"]) == shapely.affinity.translate(
        region, -700, -2000
    )
    assert "give it as --mpp" in run("slide", "score", "flange", sick, "--out", out)[1]
    assert "cannot be opened" in run("slide", "tiles", tiny_backbone, "--out", out)[1]


@needs_data
def test_a_real_slide_is_tiled_without_its_glass(run, tmp_path):
    assert (
        run("slide", "tiles", DATA / "slide" / "CMU-1-Small-Region.svs", "--out", tmp_path)[1]
        is None
    )
    tiles = [np.asarray(Image.open(file)) for file in tmp_path.glob("*.png")]
    assert 30 < len(tiles) < 9 * 12 and all(tile.min() < 200 for tile in tiles)

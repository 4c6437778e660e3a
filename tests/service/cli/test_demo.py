from types import SimpleNamespace

from PIL import Image

from models.training.presets import PRESETS


def test_the_demo_passes_one_part_and_rejects_the_other(
    run, store, real_model, monkeypatch, tmp_path
):
    """The default model of these same flanges is fitted already."""

    def fit(files, preset, rules, **options):
        assert preset == PRESETS["balanced"] and all(file.exists() for file in files)
        return SimpleNamespace(model=real_model)

    monkeypatch.setattr("service.cli.demo.fit", fit)
    monkeypatch.setattr("service.cli.demo.EXAMPLES", 1)
    output, error = run("demo", "--out", tmp_path / "out", "--parts", 4)
    assert not error and "good-part.jpg: pass" in output and "scratched-part.jpg: reject" in output
    assert Image.open(tmp_path / "out" / "scratched-overlay.png").size == (384, 384)
    listed, _ = run("history", "--history", tmp_path / "out" / "history")
    assert [line.split()[3] for line in listed.splitlines()] == [
        "reject",
        *["pass"] * 3,
        "reject",
        "pass",
    ]
    assert "scratch" in listed.splitlines()[0] and f"--history {tmp_path}/out/history" in output
    assert len(store.versions("flange")) == 1

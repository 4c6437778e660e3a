import json
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from models.errors import BadModel, GyroscanError, UnknownModel
from models.storage import checkpoint
from service.store import Store
from tests.support import ROOT


def test_the_first_version_is_active_and_later_ones_wait(store, tiny_model):
    first, second = store.find("flange"), store.add("flange", tiny_model)
    assert store.versions("flange") == [first, second]
    assert store.find("flange") == first
    assert store.find("flange:latest") == store.find(str(second)) == second
    store.activate(second)
    assert store.find("flange") == second
    with pytest.raises(UnknownModel, match="no version 7"):
        store.find("flange:7")


@pytest.mark.parametrize("name", ["../up", "Caps", "a b", "*", "", "x" * 64])
def test_a_name_cannot_leave_the_store(store, name):
    with pytest.raises(GyroscanError, match="cannot name a model"):
        store.find(name)


def test_bentoml_reads_the_store_and_the_exports(store, tiny_model, tmp_path):
    import bentoml
    from bentoml._internal.models import ModelStore

    latest = store.add("flange", tiny_model)
    assert str(ModelStore(store.root).get("flange:latest").tag) == str(latest)
    store.export(latest, tmp_path / "out.zip")
    assert str(bentoml.Model.import_from(str(tmp_path / "out.zip")).tag) == str(latest)


def test_importing_an_older_version_does_not_activate_it(store, tiny_model, tmp_path):
    other = Store(tmp_path / "other" / "models")
    newer = other.add("flange", tiny_model)
    store.export(store.find("flange"), tmp_path / "old.zip")
    older = other.import_(tmp_path / "old.zip", lambda version: version.load())
    assert other.versions("flange") == [older, newer] and other.find("flange") == newer
    with pytest.raises(GyroscanError, match="already"):
        other.import_(tmp_path / "old.zip", lambda version: None)


def relabelled(store, label, tmp_path):
    version, file = store.find("flange"), tmp_path / f"{label}.zip"
    with zipfile.ZipFile(file, "w") as archive:
        for part in version.folder.iterdir():
            archive.writestr(
                part.name, part.read_bytes().replace(version.version.encode(), label.encode())
            )
    return file


@pytest.mark.parametrize("label", ["v2", "1.2.0", "29990101-000000-000abcd"])
def test_an_imported_label_does_not_stay_the_latest(store, tiny_model, tmp_path, label):
    first = store.find("flange")
    imported = store.import_(relabelled(store, label, tmp_path), lambda version: version.load())
    assert store.find(f"flange:{label}") == store.find("flange:latest") == imported
    newer = store.add("flange", tiny_model)
    assert store.versions("flange") == [first, imported, newer]
    assert (store.find("flange"), store.find("flange:latest")) == (first, newer)


@pytest.mark.parametrize("label", ["latest", "active"])
def test_a_label_with_a_meaning_is_refused(store, tmp_path, label):
    with pytest.raises(GyroscanError, match="cannot label a version"):
        store.import_(relabelled(store, label, tmp_path), lambda version: None)
    assert len(store.versions("flange")) == 1


def test_the_store_may_be_a_volume_of_its_own(tiny_model, tmp_path):
    if not (memory := Path("/dev/shm")).is_dir() or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with TemporaryDirectory(dir=memory) as volume:
        (tmp_path / "models").symlink_to(volume)
        store = Store(tmp_path / "models")
        store.add("flange", tiny_model)
        store.activate(imported := store.import_(relabelled(store, "v2", tmp_path), lambda _: None))
        assert store.find("flange") == imported and [*store.root.iterdir()] == [
            store.root / "flange"
        ]


def test_changes_add_to_a_version_that_waits_but_not_to_one_that_was_rolled_back(store, tiny_model):
    first, second = store.find("flange"), store.add("flange", tiny_model)
    assert (store.to_change("flange"), store.to_change(str(first))) == (second, first)
    store.activate(second)
    store.activate(first)
    assert store.to_change("flange") == first
    assert store.add("flange", tiny_model) == store.to_change("flange")


def test_a_broken_export_leaves_the_store_alone(store, tmp_path):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr("model.json", "{}")
    with pytest.raises(BadModel, match=r"bad\.zip"):
        store.import_(tmp_path / "bad.zip", lambda version: None)
    assert len(store.versions("flange")) == 1


@pytest.mark.parametrize("name", [checkpoint.WEIGHTS, checkpoint.EVIDENCE, checkpoint.MANIFEST])
def test_damage_is_refused_by_name(store, name):
    version = store.find("flange")
    content = (version.folder / name).read_bytes()
    changed = (
        content.replace(b"0.0005", b"0.0006") if name.endswith("json") else content[:-1] + b"?"
    )
    (version.folder / name).write_bytes(changed)
    with pytest.raises(BadModel, match=f"{version} is damaged"):
        version.load()


def test_a_newer_format_is_refused_by_name(store):
    version = store.find("flange")
    (version.folder / checkpoint.MANIFEST).write_text(json.dumps({"format": 99}))
    with pytest.raises(BadModel, match=f"{version} has format 99.*upgrade"):
        version.load()


# Dies, or finds the disk full, at each call in turn that changes a file.
INTERRUPTED = """
import errno, os, shutil, sys
from pathlib import Path
from service.store import Store
import bentoml

home, how = Path(sys.argv[1]), sys.argv[2]
model = Store(home / "models").find("flange").load()
Store(home / "warm" / "models").add("flange", model)

def hook(event, arguments):
    global countdown
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.rename"):
        countdown -= 1
        if countdown == 0 and how == "kill":
            os._exit(9)
        if countdown == 0:
            raise OSError(errno.ENOSPC, "No space left on device")

for countdown in range(1, 200):
    shutil.copytree(home / "models", home / f"try-{countdown:03}" / "models")
    if not os.fork():
        store = Store(home / f"try-{countdown:03}" / "models")
        sys.addaudithook(hook)
        try:
            store.add("flange", model), store.add("new", model)
        finally:
            os._exit(0 if countdown > 0 else 9)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.parametrize("how", ["kill", "full"])
def test_an_interrupted_write_leaves_the_store_whole(home, store, how):
    from bentoml._internal.models import ModelStore

    subprocess.run([sys.executable, "-c", INTERRUPTED, home, how], check=True, cwd=ROOT)
    counts = []
    for attempt in sorted(home.glob("try-*")):
        after = Store(attempt / "models")
        versions = [version for name in after.names() for version in after.versions(name)]
        assert all(version.manifest() for version in versions)
        assert [after.find(name).name for name in after.names()] == after.names()
        assert after.find("flange").version == store.find("flange").version
        assert len(ModelStore(after.root).list()) == len(versions)
        counts.append(len(versions))
    assert len(counts) > 20 and set(counts) == {1, 2, 3}

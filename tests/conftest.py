import os
import shutil
import sys
from dataclasses import replace

import pytest
from cachetools import LRUCache
from hypothesis import settings

import service  # noqa: F401  Turns usage reports off before anything imports BentoML.
from loadtests.accuracy import backbone_remembering
from loadtests.rig import RedisServer
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage.lessons import Lesson
from models.training import sampling
from models.training.fit import fit
from models.training.presets import PRESETS
from models.training.teaching import teach
from service.cli import main
from service.launch import served
from service.store import Store
from tests.support import (
    NARROW_PAPER,
    TINY,
    fit_tiny,
    marked,
    require,
    write_images,
    write_tiny_backbone,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test sees the developer's models or settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GYROSCAN_")]:
            patch.delenv(name)
        patch.setenv("BENTOML_HOME", str(tmp_path_factory.mktemp("unused-home")))
        yield


@pytest.fixture(scope="session")
def features():
    return LRUCache(500)


@pytest.fixture(scope="module")
def remembering(features):
    """For tests that show the pretrained backbone the same images many times. It saves minutes."""
    with backbone_remembering(features):
        yield


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    return write_tiny_backbone(tmp_path_factory.mktemp("backbone") / "model.safetensors")


@pytest.fixture(scope="session")
def good_files(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("good"), map(flange, range(40)), ".jpg")


@pytest.fixture(scope="session")
def tiny_model(good_files, tiny_backbone):
    return fit_tiny(good_files, tiny_backbone, Rules(0.0005)).model


@pytest.fixture(scope="session")
def tiny_inspector(tiny_model):
    return Inspector(tiny_model, "cpu")


@pytest.fixture(scope="session")
def real_model(good_files, features):
    """The default preset on the pretrained backbone, which this downloads."""
    with backbone_remembering(features):
        return fit(good_files, PRESETS["balanced"], Rules()).model


@pytest.fixture(scope="session")
def paper_model(good_files):
    return fit(good_files, NARROW_PAPER, Rules(0.1)).model


@pytest.fixture(scope="session")
def shared_home(tiny_model, tmp_path_factory):
    """A store with the model `flange`, which tests leave as it is."""
    home = tmp_path_factory.mktemp("home")
    Store(home / "models").add("flange", tiny_model)
    return home


@pytest.fixture
def home(shared_home, tmp_path):
    """A copy of that store."""
    shutil.copytree(shared_home / "models", tmp_path / "home" / "models")
    return tmp_path / "home"


@pytest.fixture
def store(home):
    return Store(home / "models")


@pytest.fixture(scope="session")
def server(shared_home, tmp_path_factory):
    """`gyroscan serve` with default settings."""
    log = tmp_path_factory.mktemp("server") / "log"
    with served([], log, {"BENTOML_HOME": str(shared_home)}) as running:
        yield running


@pytest.fixture(scope="session")
def station(tiny_model, tmp_path_factory):
    """A service with a key and a history. Its model `named` has a scale and two kinds of defect."""
    home = tmp_path_factory.mktemp("station")
    lessons = [Lesson(kind, marked(99, kind), True, kind=kind) for kind in ("red", "blue")]
    scaled = replace(tiny_model.spec, rules=Rules(0.0005, mm_per_pixel=0.1))
    Store(home / "models").add("flange", tiny_model)
    Store(home / "models").add("named", teach(replace(tiny_model, spec=scaled), lessons)[0])
    env = {"GYROSCAN_API_KEY": "k3y", "GYROSCAN_HISTORY": str(home / "history")}
    with served([], home / "log", env | {"BENTOML_HOME": str(home)}) as server:
        yield server


@pytest.fixture
def redis(tmp_path):
    require("redis-server")
    with RedisServer(tmp_path) as running:
        yield running


@pytest.fixture
def few_copies(monkeypatch):
    """Disturbed copies of the images are most of a small fit's time."""
    monkeypatch.setattr(sampling, "DISTURBED_TILES", 32)


@pytest.fixture
def run(home, monkeypatch, capsys, few_copies):
    """Runs the command in this process. Returns its output, and its error message if it failed."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["gyroscan", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return capsys.readouterr().out, end.value.code or None

    monkeypatch.setenv("BENTOML_HOME", str(home))
    monkeypatch.chdir(home.parent)
    monkeypatch.setitem(PRESETS, "fast", replace(PRESETS["fast"], training=TINY.training))
    return call

import re
import subprocess
import sys

import pytest

from service.line.config import load
from tests.support import ROOT

GOOD = """
[plc]
listen = "127.0.0.1"
[cameras.top]
source = "rtsp"
url = "rtsp://me:hunter2@127.0.0.1/top"
[products.1]
top = "cap"
"""


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("listen", "lisen", "plc.lisen"),
        ('"rtsp"', '"webcam"', "cameras.top:"),
        ("rtsp://", "http://", "cameras.top.url"),
        ("[plc]", "deadline_ms = 0\n[plc]", "deadline_ms"),
        ("[plc]", "deadline_ms = 100\n[plc]", "cameras.top.delay_ms"),
        ("top =", "side =", "products.1.side"),
        ("products.1", "products.70000", "products.70000"),
        ('"cap"', '"Cap 2"', "products.1.top"),
        ('[plc]\nlisten = "127.0.0.1"', '[products.2]\ntop = "lid"', "plc:"),
        ('"rtsp"\nurl', '"folder"\npath', "cameras.top.path"),
        ('"rtsp"\nurl', '"genicam"\ntrigger = "Line1"\nusb_id', "cameras.top.trigger"),
        ("[plc]", "[plc", "not TOML"),
    ],
)
def test_a_wrong_key_is_named(old, new, key, run, tmp_path):
    (tmp_path / "line.toml").write_text(GOOD.replace(old, new))
    error = run("line", "line.toml")[1]
    assert key in error and ("hunter2" not in error or "path" in key)


def test_the_configuration_in_the_docs_is_valid(tmp_path):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/camera-to-plc.md").read_text(), re.DOTALL)
    (tmp_path / "line.toml").write_text(text[1], "utf-8-sig")
    assert load(tmp_path / "line.toml").plc


def test_it_imports_no_torch_and_no_bentoml():
    code = (
        "import sys, service.cli, service.line.station, service.line.checking; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "pymodbus" in loaded and not {"torch", "bentoml", "sqlalchemy"} & set(loaded)

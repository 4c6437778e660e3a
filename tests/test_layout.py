"""What the import rules in pyproject.toml cannot see."""

import re
import subprocess
import sys

from tests.support import ROOT

SCORE = """
import sys
from pathlib import Path
from models.inspector import Inspector
from models.storage.model import Model

folder = Path("tests/data/format-2")
Inspector(Model.load(folder, "it"), "cpu").inspect((folder / "good.png").read_bytes())
print(*sys.modules)
"""


def test_scoring_on_a_cpu_loads_nothing_that_it_does_not_use():
    loaded = subprocess.check_output([sys.executable, "-c", SCORE], cwd=ROOT, text=True).split()
    assert "models.heads.taught" in loaded
    unused = r"models\.(training|pathology|analysis)|models.*(paper|convolutions|cuda)|geoopt"
    assert [name for name in loaded if re.match(unused, name)] == []


def test_the_supervising_process_needs_no_torch():
    code = "import sys, service.app; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_one_file_uses_the_internals_of_bentoml_and_one_those_of_uvicorn():
    files = [*ROOT.glob("service/**/*.py"), *ROOT.glob("loadtests/**/*.py")]
    owners = {r"bentoml\._|_bentoml_": "internals.py", "(import|from) uvicorn": "connection.py"}
    for private, owner in owners.items():
        assert [file.name for file in files if re.search(private, file.read_text())] == [owner]

"""Where benchmarks keep their results, and the environment of the peers."""

import argparse
import importlib.util
import json
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from service.store import replacing

HERE = Path(__file__).parent
WORK = HERE.parent / ".work"
HOME = WORK / "bentoml"  # The store of the benchmarks' models.
PEERS_PYTHON = "python3.14"  # anomalib needs kornia-rs, which has no build for 3.15.


def read(name: str) -> dict[str, Any]:
    file = HERE / "results" / f"{name}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def record(name: str, keys: list[str], value: Any) -> None:
    """Sets one entry of results/NAME.json, and prints it."""
    results = node = read(name)
    for key in keys[:-1]:
        node = node.setdefault(key, {})
    node[keys[-1]] = _rounded(value)
    with replacing(HERE / "results" / f"{name}.json") as partial:
        partial.write_text(json.dumps(results, indent=1) + "\n")
    print(*keys, json.dumps(node[keys[-1]]), sep=" | ", flush=True)


def run_sections(description: str, *all_sections: Callable[[Path], None]) -> None:
    """Runs those that the command line names. Each takes the folder of the data sets."""
    sections = {section.__name__: section for section in all_sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    options = parser.parse_args()
    for section in options.sections:
        sections[section](options.data)


def model_name(run: str, data_set: str) -> str:
    return re.sub(r"\W", "-", f"{run}-{data_set}")


def processor() -> str:
    import torch

    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()}, {capability}, {torch.get_num_threads()} cores"


def run_peer(script: str, *arguments: str | Path) -> str:
    """Runs a script of peers/, and returns what it prints."""
    python = sys.executable if importlib.util.find_spec("anomalib") else _peers_python()
    command = [python, "-W", "ignore", HERE / "peers" / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _peers_python() -> Path:
    """Installs anomalib in an environment of its own, on first use."""
    home = WORK / "peers-venv"
    if not (home / "ready").exists():
        subprocess.run([PEERS_PYTHON, "-m", "venv", home], check=True)
        install = [home / "bin/pip", "install", "-r", HERE / "peers/requirements.txt"]
        subprocess.run(install, check=True, stdout=sys.stderr)
        subprocess.run([home / "bin/opt_in_out", "--opt_out"], check=True, stdout=sys.stderr)
        (home / "ready").touch()
    return home / "bin/python"

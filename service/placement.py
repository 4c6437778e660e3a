"""How many workers a service has, and which device each one uses.

The supervising process decides this, so this file does not import torch.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace

from models import host
from models.errors import GyroscanError
from service.settings import MIB, Settings
lazy from models.runners.base import devices_for

_FOUND = "_GYROSCAN_DEVICES"  # Hands the supervisor's answer to its workers.
WORKERS_A_GPU = 16  # More cannot be kept busy.
CORES_A_GPU, MEMORY_A_GPU = 2, 2048 * MIB  # For the process that runs its batches.
MEMORY_A_WORKER = 768 * MIB  # Before it holds any frame.


@dataclass(frozen=True)
class Placement:
    devices: list[str]
    workers: int
    shared: bool  # Workers send their tiles to one process for each device.
    fault: str = ""  # Why the device that was asked for cannot be used.

    @classmethod
    def of(cls, settings: Settings, devices: list[str], cores: int, memory: int) -> Placement:
        count, shared = len(devices), settings.shared_batches
        workers, on_gpus = count, devices != ["cpu"]
        if on_gpus and shared is not False:
            room = (memory - count * MEMORY_A_GPU) // (MEMORY_A_WORKER + settings.memory_mib * MIB)
            workers = max(count, min(cores - count * CORES_A_GPU, room, count * WORKERS_A_GPU))
        workers = settings.workers or workers
        return cls(devices, workers, on_gpus and workers > count if shared is None else shared)

    def device_of(self, worker: int) -> str:
        return self.devices[worker % len(self.devices)]


def place(settings: Settings) -> Placement:
    devices, fault = _devices(settings.device)
    found = Placement.of(settings, devices or ["cpu"], host.cores(), host.memory())
    return replace(found, fault=fault)


def _devices(wanted: str) -> tuple[list[str], str]:
    """Only torch knows which GPUs it can use. It is asked in a process that then ends."""
    if wanted == "cpu" or (wanted == "auto" and not host.has_nvidia_driver()):
        return ["cpu"], ""
    key = f"{_FOUND}_{wanted.replace(':', '_')}"
    if key not in os.environ:
        command = [sys.executable, "-P", "-m", __name__, wanted]
        os.environ[key] = subprocess.check_output(command, env=child_environment(), text=True)
    devices, fault = json.loads(os.environ[key])
    return devices, fault


def child_environment() -> dict[str, str]:
    """For a Python process that imports what this one does. A Bento is not installed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


if __name__ == "__main__":
    try:
        print(json.dumps([[str(device) for device in devices_for(sys.argv[1])], ""]))
    except GyroscanError as error:
        print(json.dumps([[], str(error)]))

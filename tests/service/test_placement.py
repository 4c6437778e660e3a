"""The choice of devices, workers and threads. The GPUs here are mocks."""

import math
import os

import pytest
import torch

from models import host
from models.errors import GyroscanError
from models.runners import base
from service import placement
from service.placement import Placement
from service.settings import Settings

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update it."


@pytest.fixture
def cards(monkeypatch):
    """A list of compute capabilities, to fill."""
    found = []
    monkeypatch.setattr(host, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(torch.cuda, "get_device_capability", found.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {index}")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_120"])
    base._best_devices.cache_clear()
    yield found
    base._best_devices.cache_clear()


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(base.log, "warning", lambda text, *values: said.append(text % values))
    return said


def test_a_card_that_torch_cannot_run_on_is_never_chosen(cards, warnings):
    cards += [(6, 1), (8, 9), (7, 0), (9, 0), (13, 0)]
    assert list(map(str, base.devices_for("auto"))) == ["cuda:1", "cuda:4"]
    assert len(warnings) == 3 and "Card 0 has compute capability 6.1" in warnings[0]
    assert str(base.device_for("cuda")) == "cuda:1"
    with pytest.raises(GyroscanError, match=r"cuda:2 cannot be used.*built for 7\.5, 8\.0"):
        base.device_for("cuda:2")


@pytest.mark.parametrize("installed", [True, False])
def test_an_old_driver_is_named_and_a_missing_one_is_not(cards, warnings, monkeypatch, installed):
    def fail():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(host, "has_nvidia_driver", lambda: installed)
    assert base.device_for("auto").type == "cpu"
    assert ["Using cpu" in one and "too old" in one for one in warnings] == [True] * installed
    with pytest.raises(GyroscanError, match="too old"):
        base.device_for("cuda")


def test_the_supervisor_asks_torch_and_its_workers_inherit_the_answer(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "cuda cannot be used" in placement.place(Settings(device="cuda")).fault
    monkeypatch.setattr(placement.subprocess, "check_output", None)
    assert placement.place(Settings(device="cuda")).fault


@pytest.mark.parametrize(
    ("devices", "cores", "settings", "workers", "shared"),
    [
        (["cpu"], 16, {}, 1, False),
        (["cpu"], 16, {"workers": 4}, 4, False),
        (["cuda:0"], 2, {}, 1, False),
        (["cuda:0"], 16, {}, 14, True),
        (["cuda:0"], 128, {}, 16, True),
        (["cuda:0"], 16, {"memory_mib": 40_000}, 3, True),
        (["cuda:0"], 16, {"workers": 1}, 1, False),
        (["cuda:0"], 16, {"shared_batches": False}, 1, False),
        (["cuda:1", "cuda:3"], 4, {}, 2, False),
        (["cuda:1", "cuda:3"], 12, {}, 8, True),
    ],
)
def test_workers_fill_the_cores_and_use_every_gpu(devices, cores, settings, workers, shared):
    found = Placement.of(Settings(**settings), devices, cores, memory=2**37)
    assert (found.workers, found.shared) == (workers, shared)
    assert {found.device_of(worker) for worker in range(workers)} == set(devices)


def old_weight(cores):
    return 1 + (1024 * cores - 2) * 9999 // 262_142


def new_weight(cores):
    bits = math.log2(1024 * cores)
    return math.ceil(10 ** ((bits**2 + 125 * bits) / 612 - 7 / 34))


@pytest.mark.parametrize(
    ("files", "kubernetes", "cores"),
    [
        ({}, True, 64),
        ({"cpu.max": "max 100000", "cpu.weight": 100}, False, 64),
        ({"cpu.max": "250000 100000"}, False, 2),
        ({"cpu.max": "50000 100000"}, False, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, False, 64),
        ({"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, False, 3),
        ({"cpu/cpu.shares": 4096}, True, 4),
        ({"cpu.weight": 1}, True, 64),
        ({"cpu.weight": old_weight(4)}, True, 4),
        ({"cpu.weight": old_weight(32)}, True, 32),
        ({"cpu.weight": new_weight(4)}, True, 7),
        ({"cpu.weight": new_weight(4), "cpu.max": "400000 100000"}, True, 4),
    ],
)
def test_threads_follow_a_containers_limit_and_request(
    files, kubernetes, cores, tmp_path, monkeypatch
):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if kubernetes:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    assert host.cores(tmp_path) == cores


def test_memory_follows_a_containers_limit(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert host.memory(tmp_path) > 2**29
    (tmp_path / "memory.max").write_text("1000000\n")
    assert host.memory(tmp_path) == 1_000_000

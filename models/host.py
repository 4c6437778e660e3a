"""What this machine or container offers. This file needs no torch."""

import ctypes
import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def cores(cgroup: Path = CGROUP) -> int:
    """The cores that this process may use, within a container's CPU limit and CPU request."""
    limits = [os.process_cpu_count() or 1, _limit(cgroup)]
    if "KUBERNETES_SERVICE_HOST" in os.environ:  # Elsewhere, a weight is not a number of cores.
        limits.append(_request(cgroup))
    return max(1, int(min(limits)))


def memory(cgroup: Path = CGROUP) -> int:
    """In bytes, within a container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *_numbers(cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")])


def _numbers(*files: Path) -> list[int]:
    words = (word for file in files if file.exists() for word in file.read_text().split())
    return [int(word) for word in words if word.isdigit()]  # "max" and -1 mean no limit.


def _limit(cgroup: Path) -> float:
    names = "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    found = _numbers(*(cgroup / name for name in names))
    return found[0] / found[1] if len(found) == 2 else math.inf


def _request(cgroup: Path) -> float:
    """Kubernetes gives 1,024 shares for each core, and 2 to a container with no request."""
    shares: float = next(iter(_numbers(cgroup / "cpu/cpu.shares")), 2)
    if (weight := next(iter(_numbers(cgroup / "cpu.weight")), 1)) > 1:
        # Runtimes turn shares into a weight by one of two formulas. We invert both and take the
        # larger result, since too few threads would be the worse mistake.
        linear = 2 + weight * 262_142 / 9999
        quadratic = 2 ** ((math.sqrt(125**2 + 2448 * (math.log10(weight) + 7 / 34)) - 125) / 2)
        shares = max(linear, quadratic)
    return shares / 1024 if shares > 2 else math.inf

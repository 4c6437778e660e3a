"""Runs `gyroscan serve` as a child process on loopback, for the demo, tests and benchmarks."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from models.errors import GyroscanError

START_SECONDS = 180
STOP_SECONDS = 70


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Served:
    port: int
    process: subprocess.Popen[bytes]
    log: Path
    client: httpx.Client

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_until_ready(self) -> None:
        self._wait(lambda: self.client.get("/readyz", timeout=1).is_success)

    def wait_for_workers(self, count: int) -> None:
        """The service is ready as soon as its first worker is. This is for a single model."""
        self._wait(lambda: self.log.read_text().count('"Serving ') >= count)

    def _wait(self, started: Callable[[], bool]) -> None:
        give_up = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < give_up:
            with suppress(httpx.TransportError):
                if started():
                    return
            time.sleep(0.05)
        raise GyroscanError(f"the service did not start:\n{self.log.read_text()[-3000:]}")


@contextmanager
def served(
    names: Sequence[str],
    log: Path,
    env: Mapping[str, str] | None = None,
    command: Sequence[str] = (sys.executable, "-P", "-m", "service.cli", "serve"),
    cwd: Path | None = None,
) -> Iterator[Served]:
    port, environment = free_port(), {**os.environ, **(env or {})}
    key = environment.get("GYROSCAN_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    arguments = [*command, *names, "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            arguments, stdout=output, stderr=output, env=environment, cwd=cwd
        ) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False
        ) as client,
    ):
        try:
            service = Served(port, process, log, client)
            service.wait_until_ready()
            yield service
        finally:
            _stop(process, log)


def _stop(process: subprocess.Popen[bytes], log: Path) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        raise GyroscanError(f"the service did not stop:\n{log.read_text()[-3000:]}") from None

"""Real programs on loopback, for drills and tests: Redis, HAProxy, and a service's processes."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from loadtests.records import HERE, WORK
from service.launch import Served, free_port


def program(name: str) -> str | None:
    """Looks on the PATH, and where Debian and tests/install-programs.sh put programs."""
    folders = [os.environ["PATH"], "/usr/sbin", WORK / "programs" / "bin"]
    folders += Path("/usr/lib/postgresql").glob("*/bin")
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def wait_for_port(port: int) -> None:
    for _ in range(6000):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.01)
    raise TimeoutError(f"nothing listens on port {port}")


@contextmanager
def running(
    command: Sequence[str | Path], port: int, env: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[bytes]]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, **env}, **quiet) as process:
        try:
            wait_for_port(port)
            yield process
        finally:
            process.kill()


class Process:
    """A program that can be killed and started again."""

    def __init__(self, command: Sequence[Any], log: Path, port: int | None = None) -> None:
        self._command, self.log, self.port = list(map(str, command)), log, port

    def start(self) -> None:
        env = os.environ | {"PYTHONPATH": str(HERE.parent)}
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self._command, stdout=output, stderr=output, cwd=self.log.parent, env=env
            )
        if self.port:
            wait_for_port(self.port)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class RedisServer(Process):
    def __init__(self, folder: Path, password: str | None = None, tls: bool = False) -> None:
        self.port, self.log = free_port(), folder / "redis.log"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", str(folder)]
        address = f"{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.url = f"redis://{address}"
        self._command += ["--port", "0" if tls else str(self.port)]
        if password:
            self._command += ["--requirepass", password]
        if tls:
            certificate, key = _certificate(folder)
            self._command += ["--tls-port", str(self.port), "--tls-auth-clients", "no"]
            self._command += ["--tls-cert-file", str(certificate), "--tls-key-file", str(key)]
            self.url = f"rediss://{address}?ssl_ca_certs={certificate}"
        self.client = redis.Redis.from_url(self.url)

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.kill()


def _certificate(folder: Path) -> tuple[Path, Path]:
    certificate, key = folder / "redis.crt", folder / "redis.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return certificate, key


@contextmanager
def haproxy(template: Path, replicas: Sequence[Served], folder: Path) -> Iterator[int]:
    """The shipped configuration, pointed at these replicas. Yields its port."""
    port, text = free_port(), template.read_text()
    for index, replica in enumerate(replicas, 1):
        text = text.replace(f"gyroscan-{index}:3000", f"127.0.0.1:{replica.port}")
    (folder / "haproxy.cfg").write_text(text.replace("bind :3000", f"bind 127.0.0.1:{port}"))
    with running(["haproxy", "-db", "-f", folder / "haproxy.cfg"], port):
        yield port


def workers(service: Served) -> list[psutil.Process]:
    return psutil.Process(service.process.pid).children()


def memory_mib(service: Served) -> float:
    processes = [psutil.Process(service.process.pid), *workers(service)]
    return sum(process.memory_info().rss for process in processes) / 2**20


def samples(url: str, name: str) -> list[tuple[dict[str, str], float]]:
    """The labels and the value of each sample of that name."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]


def metric(service: Served, name: str, **labels: str) -> float:
    """The sum of the samples of that name that have these labels."""
    found = samples(service.url, name)
    return sum(value for own, value in found if labels.items() <= own.items())

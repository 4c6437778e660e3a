"""Real stores on loopback, for the history's tests and benchmarks: PostgreSQL and S3."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import psycopg

from loadtests.rig import program, running
from service.launch import free_port


class PostgresServer:
    def __init__(self) -> None:
        self.port, self._databases = free_port(), 0
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._folder = Path(tempfile.mkdtemp(prefix="gyroscan-postgres-"))

    def _run(self, name: str, *arguments: str) -> None:
        command = [program(name), "--pgdata", self._folder, *arguments]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run("pg_ctl", "--options", options, "--log", f"{self._folder}/log", "start")

    def kill(self) -> None:
        self._run("pg_ctl", "--mode", "immediate", "stop")

    def new_database(self) -> str:
        """Returns its URL."""
        server, name = f"postgresql://line@127.0.0.1:{self.port}", f"history_{self._databases}"
        self._databases += 1
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def __enter__(self) -> Self:
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--username", "line", "--auth", "trust", "--no-sync", "-E", "UTF8")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._folder)


@contextmanager
def s3_server(folder: Path) -> Iterator[dict[str, str]]:
    """SeaweedFS. Yields the environment of a client."""
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command = [program("weed"), "server", f"-dir={folder}", "-s3", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [
        "-master.volumeSizeLimitMB=8",
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
    ]
    for part, port in ports.items():
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
    keys = {"AWS_ACCESS_KEY_ID": "line", "AWS_SECRET_ACCESS_KEY": "secret"}
    with running(command, ports["s3"], keys):
        address = f"http://127.0.0.1:{ports['s3']}"
        yield keys | {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true"}

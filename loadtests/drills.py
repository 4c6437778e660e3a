"""Faults under load, on loopback: python -m loadtests.drills DATA_DIR [DRILL...]

Each drill records what it saw, and the command fails if a promise was broken.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import httpx
import numpy as np

from loadtests.load import Client, Reply, at_rate, back_to_back, summary, unseen
from loadtests.records import HERE, HOME, WORK, record
from loadtests.rig import RedisServer, haproxy, memory_mib, metric, workers
from loadtests.speed import Bench, batching_totals, photograph
from models.images.datasets import image_files
from models.scoring.result import Verdict
from service.launch import Served

RATE = 15  # Frames a second: a busy line, well within two cores.


def statuses(replies: Sequence[Reply]) -> dict[str, int]:
    return dict(Counter(str(reply.status) for reply in replies))


def outcome(reply: dict[str, Any]) -> str:
    """The verdict, or the error's code."""
    return str(reply.get("verdict") or reply["error"]["code"])


def route_outcome(route: str, reply: httpx.Response) -> str:
    if reply.is_success and route != "/score":
        return reply.headers.get("x-verdict", "embedding")
    return outcome(reply.json())


def expected_outcome(route: str, offline: str) -> str:
    return "embedding" if route == "/embed" and offline in ("pass", "reject") else offline


def slowest_ms(replies: Sequence[Reply]) -> float:
    return 1000 * max(reply.seconds for reply in replies)


@contextmanager
def peak_memory(service: Served) -> Iterator[list[float]]:
    """Yields a list that fills with readings, in MiB."""
    readings, watching = [memory_mib(service)], True

    def watch() -> None:
        while watching:
            readings.append(memory_mib(service))
            time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        pool.submit(watch)
        try:
            yield readings
        finally:
            watching = False


class Drills(Bench):
    def __init__(self, data: Path) -> None:
        super().__init__(data)
        self.odd_files = [*image_files(data / "faults"), *image_files(data / "formats")]
        self.broken: list[str] = []

    def report(self, drill: str, held: bool, **seen: Any) -> None:
        record("drills", [drill], {"held": bool(held), **seen})
        if not held:
            self.broken.append(drill)

    def main_job(self) -> None:
        """The test set and every odd or broken file, to all three routes from 16 clients."""
        files = [*self.files, *self.odd_files]
        offline = self.outcomes_offline(files)
        with (
            RedisServer(WORK) as redis,
            self.serving("balanced", GYROSCAN_REDIS_URL=redis.url) as service,
        ):
            before = workers(service)
            jobs = [(route, file) for route in ("/score", "/mask", "/embed") for file in files]
            order = np.random.default_rng(0).permutation(len(jobs))
            jobs = [jobs[index] for index in order]
            with ThreadPoolExecutor(16) as pool:
                replies = list(
                    pool.map(
                        lambda job: service.client.post(job[0], content=job[1].read_bytes()), jobs
                    )
                )
            tiles, batches, _ = batching_totals(service).tolist()
            lost = len(set(before) - set(workers(service)))
        differing = sum(
            route_outcome(route, reply) != expected_outcome(route, offline[file])
            for (route, file), reply in zip(jobs, replies, strict=True)
        )
        # One pass for each different file that can be read.
        readable = {file.read_bytes() for file in files if offline[file] in get_args(Verdict)}
        self.report(
            "main job",
            all(offline[file] in ("pass", "reject") for file in self.files)
            and not differing
            and not lost
            and batches < tiles == len(readable),
            files=len(files),
            statuses=dict(Counter(str(reply.status_code) for reply in replies)),
            outcomes_unlike_the_command=differing,
            workers_lost=lost,
            passes=tiles,
            mean_batch=tiles / batches,
        )

    def outcomes_offline(self, files: Sequence[Path]) -> dict[Path, str]:
        if "balanced" not in self.store.names():
            self.fit("balanced")
        line = [sys.executable, "-m", "service.cli", "score", "balanced", "--json", *files]
        env = os.environ | {"BENTOML_HOME": str(HOME)}
        # It exits with 1, as some of the files are broken.
        output = subprocess.run(line, env=env, capture_output=True, check=False).stdout
        return {Path(row["file"]): outcome(row) for row in map(json.loads, output.splitlines())}

    def redis(self) -> None:
        """Each fault begins after 1 s of traffic, half of it repeats, and ends 2.5 s later."""
        images = self.images[::7]
        with (
            RedisServer(WORK, password="drill", tls=True) as redis,
            self.serving("balanced", GYROSCAN_REDIS_URL=redis.url) as service,
        ):
            client = Client(service.port)
            expected = [r.json()["verdict"] for r in back_to_back(client, iter(images), 1, 60)]

            def spoil() -> None:
                for key in redis.client.scan_iter():
                    redis.client.set(key, os.urandom(3000))

            def limit(size: int) -> None:
                redis.client.config_set("maxmemory", size)

            faults = {
                "killed, then restarted": (redis.kill, redis.start),
                "frozen": (
                    lambda: redis.process.send_signal(signal.SIGSTOP),
                    lambda: redis.process.send_signal(signal.SIGCONT),
                ),
                "full": (lambda: limit(1), lambda: limit(0)),
                "holding garbage": (spoil, spoil),
            }
            for name, (begin, end) in faults.items():
                frames = (
                    f for pair in zip(unseen(images), cycle(images), strict=False) for f in pair
                )
                replies = at_rate(client, frames, RATE, 6, [(1, begin), (3.5, end)])
                changed = sum(
                    reply.json().get("verdict") != expected[index // 2 % len(images)]
                    for index, reply in enumerate(replies)
                )
                settled = replies[2 * RATE : 7 * RATE // 2] + replies[9 * RATE // 2 :]
                normal = slowest_ms(replies[:RATE])
                self.report(
                    f"Redis {name}",
                    not changed
                    and slowest_ms(settled) < 2 * normal
                    and metric(service, "gyroscan_cache_up"),
                    statuses=statuses(replies),
                    changed_verdicts=changed,
                    slowest_before_ms=normal,
                    slowest_ms=slowest_ms(replies),
                    slowest_from_1_s_after_ms=slowest_ms(settled),
                )

    def overload(self) -> None:
        with self.serving("balanced", GYROSCAN_DEADLINE_MS="500") as service:
            client, frames = Client(service.port), unseen(self.images)
            capacity = summary(back_to_back(client, frames, 4, 3))["per_second"]
            with peak_memory(service) as memory:
                replies = at_rate(client, frames, 5 * capacity, 10)
            after = summary(back_to_back(client, islice(frames, 10), 1, 5))
        accepted = [reply for reply in replies if reply.status == 200]
        shed = [reply for reply in replies if b"overloaded" in reply.body]
        late = len(replies) - len(accepted) - len(shed)
        self.report(
            "five times the capacity, deadline 500 ms",
            not late and slowest_ms(accepted) < 520 and summary(shed)["p99_ms"] < 100,
            statuses=statuses(replies),
            accepted_but_late=late,
            accepted_a_second=len(accepted) / 10,
            slowest_accepted_ms=slowest_ms(accepted),
            refusal_p99_ms=summary(shed)["p99_ms"],
            memory_growth_mib=max(memory) - memory[0],
            p50_after_ms=after["p50_ms"],
        )

    def slow_uploads(self) -> None:
        with self.serving("balanced") as service, ExitStack() as stack:
            for _ in range(500):
                stalled = stack.enter_context(socket.create_connection(("127.0.0.1", service.port)))
                stalled.sendall(
                    b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 300000000\r\n\r\n"
                    + bytes(50_000)
                )
            result = summary(at_rate(Client(service.port), unseen(self.images), RATE, 4))
        held = set(result["statuses"]) == {"200"} and result["p99_ms"] < 200
        self.report(
            "500 stalled uploads", held, statuses=result["statuses"], p99_ms=result["p99_ms"]
        )

    def large_frames(self) -> None:
        for kind in ("JPEG", "BMP"):
            image = photograph(self.files[0], (8100, 8100), kind)
            with self.serving("balanced") as service, peak_memory(service) as memory:
                replies = back_to_back(Client(service.port), islice(unseen([image]), 12), 12, 60)
            growth = max(memory) - memory[0]
            self.report(
                f"12 frames of 65 MP at once, {kind}",
                growth < 2048 and {"200"} <= set(statuses(replies)) <= {"200", "503"},
                statuses=statuses(replies),
                memory_growth_mib=growth,
            )

    def replicas(self) -> None:
        with RedisServer(WORK) as redis, ExitStack() as stack:
            env = {
                "GYROSCAN_REDIS_URL": redis.url,
                "GYROSCAN_API_KEY": "drill",
                "OMP_NUM_THREADS": "1",
            }
            one, two = (stack.enter_context(self.serving("balanced", **env)) for _ in range(2))
            port = stack.enter_context(
                haproxy(HERE.parent / "deploy" / "haproxy.cfg", [one, two], WORK)
            )
            shared = [
                replica.client.post("/score", content=image).json()["cached"]
                for image, order in zip(self.images, [(one, two), (two, one)], strict=False)
                for replica in order
            ] == [False, True, False, True]
            client = Client(port, headers={"Authorization": "Bearer drill"})
            replies = at_rate(client, unseen(self.images), RATE, 6, [(2, one.process.terminate)])
            self.report(
                "one of two replicas stopped",
                shared and set(statuses(replies)) == {"200"} and one.process.poll() == 0,
                statuses=statuses(replies),
                slowest_ms=slowest_ms(replies),
                hit_each_others_entries=shared,
            )

    def killed_worker(self) -> None:
        with self.serving("balanced") as service:
            workers(service)[0].kill()
            start = time.perf_counter()
            service.wait_until_ready()
            seconds = time.perf_counter() - start
            reply = service.client.post("/score", content=self.images[0])
        self.report("worker killed", reply.is_success, seconds_until_ready=seconds)

    def activations(self) -> None:
        """Two versions take turns under traffic."""
        with self.serving("balanced") as service:
            first = self.store.find("balanced")
            versions = [self.store.add("balanced", first.load()), first]
            client, frames = Client(service.port), unseen(self.images)
            replies, memory = [], []
            for version in islice(cycle(versions), 24):
                self.store.activate(version)
                give_up = time.monotonic() + 30
                while time.monotonic() < give_up:
                    replies += at_rate(client, frames, RATE, 1)
                    if served := replies[-1].json()["model"]["version"] == version.version:
                        break
                if not served:
                    break
                memory.append(memory_mib(service))
        # The old model is freed a moment after the change, so take the lowest of a few readings.
        early, late = min(memory[:4], default=0), min(memory[-4:], default=0)
        self.report(
            "24 activations",
            len(memory) == 24 and set(statuses(replies)) == {"200"} and late - early < 100,
            statuses=statuses(replies),
            slowest_ms=slowest_ms(replies),
            memory_at_first_mib=early,
            memory_at_last_mib=late,
        )

    def soak(self) -> None:
        """A tenth of the frames are new; one in a hundred is cut short; the routes take turns."""
        small = [photograph(file, (256, 256), "JPEG") for file in self.files]
        mix = [*small, *small[:17], small[0][:500]]
        with (
            TemporaryDirectory() as scratch,
            self.serving("fast", TMPDIR=scratch, GYROSCAN_CACHE_MIB="2") as service,
        ):
            new = unseen(small)
            frames = (next(new) if n % 10 == 0 else frame for n, frame in enumerate(cycle(mix)))
            routes = cycle(["/score", "/mask", "/embed", "/mask?format=json", "/score"])
            counts, memory, files, descriptors = Counter(), [], [], []
            for route in islice(routes, 20):
                replies = back_to_back(Client(service.port, route), islice(frames, 5000), 16, 600)
                counts.update(statuses(replies))
                time.sleep(0.2)
                memory.append(memory_mib(service))
                files.append(sum(1 for top in (Path(scratch), HOME) for _ in top.rglob("*")))
                descriptors.append(workers(service)[0].num_fds())
        growth = memory[-1] - memory[4]
        self.report(
            "soak",
            set(counts) <= {"200", "400"}
            and growth < 20
            and files[-1] == files[4]
            and descriptors[-1] <= descriptors[4],
            statuses=dict(counts),
            memory_at_25_000_mib=memory[4],
            memory_at_100_000_mib=memory[-1],
            new_files=files[-1] - files[4],
        )


def main() -> None:
    drills = [
        "main_job",
        "redis",
        "overload",
        "slow_uploads",
        "large_frames",
        "replicas",
        "killed_worker",
        "activations",
        "soak",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("drills", nargs="*", default=drills, help=", ".join(drills))
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    runner = Drills(options.data)
    for drill in options.drills:
        getattr(runner, drill)()
    if runner.broken:
        raise SystemExit(f"Not held: {'; '.join(runner.broken)}")


if __name__ == "__main__":
    main()

"""HTTP load on a service on this machine: python -m loadtests.load IMAGE... [--port 3000]

The client is a few lines over asyncio's streams, because it shares the cores that it measures.
"""

import argparse
import asyncio
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

BROKEN = 0  # The status of a request whose connection failed.


@dataclass(frozen=True)
class Reply:
    due: float
    seconds: float
    status: int
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    """Keeps as many connections as it has requests under way."""

    def __init__(self, port: int, route: str = "/score", headers: Mapping[str, str] = {}) -> None:
        self._port, self._idle = port, []
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\n{lines}Content-Length: ".encode()

    async def post(self, body: bytes, due: float | None = None) -> Reply:
        due = due or time.perf_counter()
        try:
            streams = self._idle.pop() if self._idle else None
            reader, writer = streams or await asyncio.open_connection("127.0.0.1", self._port)
            writer.writelines([self._head + b"%d\r\n\r\n" % len(body), body])
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].split()[0])
            status, content = int(head.split()[1]), await reader.readexactly(length)
            if b"connection: close" in head:
                writer.close()
            else:
                self._idle.append((reader, writer))
        except OSError, asyncio.IncompleteReadError:
            status, content = BROKEN, b""
        return Reply(due, time.perf_counter() - due, status, content)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def unseen(images: Iterable[bytes]) -> Iterator[bytes]:
    """The images over and over, with new padding each time, so that no cache knows them."""
    return (image + os.urandom(12).hex().encode() for image in itertools.cycle(images))


def back_to_back(
    client: Client, frames: Iterator[bytes], clients: int, seconds: float
) -> list[Reply]:
    """Each client sends its next frame when it has its reply, until time or frames run out."""
    replies, end = [], time.perf_counter() + seconds

    async def one() -> None:
        while time.perf_counter() < end and (frame := next(frames, None)):
            replies.append(await client.post(frame))

    async def run() -> None:
        await asyncio.gather(*(one() for _ in range(clients)))
        client.close()

    uvloop.run(run())
    return replies


def at_rate(
    client: Client,
    frames: Iterator[bytes],
    rate: float,
    seconds: float,
    events: Sequence[tuple[float, Callable[[], object]]] = (),
) -> list[Reply]:
    """Frames come on time whatever the replies do, and each is timed from when it was due.

    Each event is called, on a thread, at its number of seconds from the start.
    """

    async def later(delay: float, event: Callable[[], object]) -> None:
        await asyncio.sleep(delay)
        await asyncio.to_thread(event)

    async def run() -> list[Reply]:
        happening = asyncio.gather(*(later(*event) for event in events))
        start, sent = time.perf_counter(), []
        for due in start + np.arange(round(rate * seconds)) / rate:
            await asyncio.sleep(due - time.perf_counter())
            sent.append(
                asyncio.create_task(client.post(next(frames), min(due, time.perf_counter())))
            )
        replies = await asyncio.gather(*sent)
        await happening
        client.close()
        return replies

    return uvloop.run(run())


def summary(replies: Sequence[Reply]) -> dict[str, Any]:
    times = 1000 * np.array([reply.seconds for reply in replies])
    span = max(reply.due + reply.seconds for reply in replies) - min(reply.due for reply in replies)
    return {
        "mean_ms": float(times.mean()),
        "p50_ms": float(np.median(times)),
        "p99_ms": float(np.quantile(times, 0.99)),
        "per_second": float(len(replies) / span),
        "statuses": dict(Counter(str(reply.status) for reply in replies)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--port", type=int, default=3000)
    parser.add_argument("--route", default="/score")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rate", type=float, help="frames a second, in place of --clients")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    key = os.environ.get("GYROSCAN_API_KEY")
    client = Client(options.port, options.route, {"Authorization": f"Bearer {key}"} if key else {})
    frames = unseen(file.read_bytes() for file in options.images)
    if options.rate:
        print(json.dumps(summary(at_rate(client, frames, options.rate, options.seconds))))
    else:
        print(json.dumps(summary(back_to_back(client, frames, options.clients, options.seconds))))


if __name__ == "__main__":
    main()

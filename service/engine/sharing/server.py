"""The batch server: one process that runs every model on one device, for all workers.

A worker starts it. It ends when its last worker has left, or when the device stops working.
"""

import gc
import logging
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from threading import Lock, Thread
from typing import Any
from weakref import WeakValueDictionary

import torch

from models.images.tiling import Tile
from models.inspector import Inspector
from models.runners.base import RUNNERS, TileOutput, device_for
from service import logs, metrics
from service.engine.sharing.channel import Channel
from service.engine.threads import STUCK_SECONDS, Device
from service.settings import load_settings
from service.store import Version

WATCH_SECONDS = 0.5

log = logging.getLogger("gyroscan")

_Call = tuple[Sequence[Tile], Future[list[TileOutput]]]


class SharedModel:
    """A batch takes the tiles of all calls that are waiting when the device becomes free."""

    def __init__(self, name: str, inspector: Inspector, device: Device, most: int | None) -> None:
        self._inspector, self._runner, self._device = inspector, inspector.runner, device
        self._largest = self._runner.largest_batch(most)
        self._sizes = metrics.BATCH.labels(name)
        self._lock = Lock()
        self.waiting: deque[_Call] = deque()

    def run(self, tiles: Sequence[Tile]) -> list[TileOutput]:
        result: Future[list[TileOutput]] = Future()
        self.waiting.append((tiles, result))
        self._device.submit(self._run_one_batch)
        return result.result()

    def summarise(self, sums: Any) -> Any:
        return self._device.submit(lambda: self._runner.summarise(sums)).result()

    def _run_one_batch(self) -> None:
        calls: list[_Call] = []
        with self._lock:
            room = self._largest
            while self.waiting and (not calls or len(self.waiting[0][0]) <= room):
                calls.append(self.waiting.popleft())
                room -= len(calls[-1][0])
        if calls:  # Otherwise an earlier batch has taken this call.
            self._run(calls)

    def _run(self, calls: list[_Call]) -> None:
        """If the batch fails, each call runs alone. So one worker's tile cannot fail another's."""
        try:
            outputs = self._runner.run([tile for tiles, _ in calls for tile in tiles])
        except Exception as error:
            if len(calls) > 1:
                for call in calls:
                    self._run([call])
                return
            calls[0][1].set_exception(RuntimeError(f"the batch server failed: {error!r}"))
            self._check_device()
            return
        self._sizes.observe(len(outputs))
        for tiles, result in calls:
            result.set_result(outputs[: len(tiles)])
            del outputs[: len(tiles)]

    def _check_device(self) -> None:
        """After some CUDA errors, only a new process can use the GPU again."""
        try:
            self._inspector.self_test()
        except Exception:
            log.exception("The model failed its self-test")
            self._device.failed = True


class Server:
    def __init__(self, device: str, max_batch: int | None) -> None:
        self._name, self._max_batch = device, max_batch
        kind = device_for(device).type
        self._device = Device(RUNNERS[kind].lanes, torch.get_num_threads() if kind == "cpu" else 1)
        # Each connection holds one model. A model is freed with its last connection.
        self._models: WeakValueDictionary[Version, SharedModel] = WeakValueDictionary()
        self._loading = Lock()

    def serve(self, listener: socket.socket) -> None:
        listener.settimeout(WATCH_SECONDS)
        connections: list[Thread] = []
        while not self._device.failed and self._device.stuck_for() < STUCK_SECONDS:
            try:
                channel = Channel(listener.accept()[0])
            except TimeoutError:
                if not (connections := [one for one in connections if one.is_alive()]):
                    return
            else:
                connections.append(Thread(target=self._answer, args=[channel], daemon=True))
                connections[-1].start()
        log.critical("The device does not recover: its batch server ends")

    def _answer(self, channel: Channel) -> None:
        with closing(channel), suppress(OSError):
            version = channel.receive()
            try:
                model = self._models.get(version) or self._load(version)
            except Exception as error:
                channel.send(str(error) or repr(error))
                return
            channel.send(None)
            while True:
                method, argument = channel.receive()
                try:
                    result = getattr(model, method)(argument)
                except Exception as error:
                    result = RuntimeError(str(error))  # Its traceback would keep the model.
                channel.send(result)

    def _load(self, version: Version) -> SharedModel:
        with self._loading:
            if not (model := self._models.get(version)):
                inspector = Inspector(version.load(), self._name)
                inspector.warm_up()
                model = SharedModel(version.name, inspector, self._device, self._max_batch)
                self._models[version] = model
            return model


def main(listener: str, device: str) -> None:
    # A signal to stop reaches this process too. But the workers need it for their last requests.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    logs.configure()
    for lowest_of_all_processes in (metrics.READY, metrics.CACHE_UP):  # The workers report these.
        lowest_of_all_processes.set(1)
    gc.freeze()  # A full collection of torch's objects would stall a batch.
    Server(device, load_settings().max_batch).serve(socket.socket(fileno=int(listener)))
    os._exit(0)  # A stuck model thread would block a normal exit.


if __name__ == "__main__":
    main(*sys.argv[1:])

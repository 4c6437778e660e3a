"""The cameras and the service of one line, opened and closed together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from models.errors import naming
from service.line import config
from service.line.cameras.base import Camera, Source
from service.line.cameras.folder import WatchedFolder
from service.line.cameras.genicam import GenICamera
from service.line.cameras.video import LiveVideo, VideoFile
from service.line.client import Client


@dataclass(frozen=True)
class Equipment:
    cameras: dict[str, Camera]
    service: Client


def _source(camera: config.Source, deadline: float | None) -> Source:
    match camera:
        case config.Folder():
            return WatchedFolder(camera, deadline)
        case config.Video():
            return VideoFile(camera)
        case config.GenICam():
            return GenICamera(camera)
    return LiveVideo(camera)


@asynccontextmanager
async def connecting(line: config.Config, triggered: bool) -> AsyncIterator[Equipment]:
    """Does not wait for anything to answer. Each link keeps trying by itself."""
    deadline = line.deadline_ms / 1000 if triggered else None
    cameras = {}
    for name, one in line.cameras.items():
        with naming(f"cameras.{name}"):
            cameras[name] = Camera(name, _source(one, deadline))
    service = Client(line.service)
    for camera in cameras.values():
        camera.start()
    try:
        yield Equipment(cameras, service)
    finally:
        await service.close()
        await asyncio.gather(*(asyncio.to_thread(one.stop) for one in cameras.values()))

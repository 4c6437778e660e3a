"""A video file, a USB camera or an RTSP stream, through OpenCV."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

from models.errors import GyroscanError
from models.images.raw import PixelFormat, Raw
from service.line.cameras.base import Ended, Frame, Source
from service.line.config import Stream, Usb, Video
from service.line.results import Trigger

SILENT_MS = 3000  # A stream that sends nothing for this long is lost.
CLOCK_DRIFT = 2e-4  # The camera's clock may be this much slower than ours.
CATCH_UP_SECONDS = 0.5  # A stream may begin with old frames, which come at once.

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")  # Its lines would break the JSON log.


def _frame(capture: cv2.VideoCapture) -> Frame:
    found, pixels = capture.retrieve()
    if not found:
        raise OSError("its frame cannot be decoded")
    return Frame(pixels.tobytes(), Raw(pixels.shape[1], pixels.shape[0], PixelFormat("BGR", 8)))


class VideoFile(Source):
    """Each trigger gets the next frame."""

    idle_seconds = 0.2

    def __init__(self, config: Video) -> None:
        self._capture = cv2.VideoCapture(str(config.path), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise GyroscanError(f"{config.path} is not a video that can be read")

    @contextmanager
    def connected(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # A file is read only once.
            raise Ended(str(error)) from None
        finally:
            self._capture.release()

    def next(self) -> Frame:
        if not self._capture.grab():
            raise Ended("the video has ended")
        return _frame(self._capture)

    def take(self, trigger: Trigger) -> Frame:
        return self.next()


class Clock:
    """Tells when a frame was taken. A frame that was held up arrives late, but keeps its stamp."""

    def __init__(self) -> None:
        self._offset, self._last = math.inf, 0.0

    def taken(self, stamp: float, arrived: float) -> float:
        """In our time, if the quickest frame so far had no delay."""
        slack, self._last = CLOCK_DRIFT * (arrived - self._last), arrived
        self._offset = min(self._offset + slack, arrived - stamp)
        return stamp + self._offset


class LiveVideo(Source):
    idle_seconds = 0  # Every frame is read as it comes, so that none waits in a buffer.

    def __init__(self, config: Stream | Usb) -> None:
        self._config = config

    def _open(self) -> cv2.VideoCapture:
        if isinstance(config := self._config, Stream):
            limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 3 * SILENT_MS]
            limits += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, SILENT_MS]
            # Each further thread of the decoder would hold back one frame.
            return cv2.VideoCapture(
                config.url, cv2.CAP_FFMPEG, [*limits, cv2.CAP_PROP_N_THREADS, 1]
            )
        capture = cv2.VideoCapture(str(config.device), cv2.CAP_V4L2)
        sizes = {cv2.CAP_PROP_FRAME_WIDTH: config.width, cv2.CAP_PROP_FRAME_HEIGHT: config.height}
        for key, pixels in sizes.items():
            if pixels:
                capture.set(key, pixels)
        return capture

    @contextmanager
    def connected(self) -> Iterator[None]:
        self._capture, self._clock = self._open(), Clock()
        try:
            if not self._capture.isOpened():
                raise OSError("it cannot be opened")
            self._grab()
            caught_up = time.monotonic() + CATCH_UP_SECONDS
            while self._grab() < caught_up:
                pass
            yield
        finally:
            self._capture.release()

    def _grab(self) -> float:
        """Reads the next frame, and says when it was taken."""
        if not self._capture.grab():
            raise OSError("it sends no frames")
        stamp, now = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, time.monotonic()
        if (taken := self._clock.taken(stamp, now)) < now - SILENT_MS / 1000:
            raise OSError("its frames are seconds old, or its clock has jumped")
        return taken

    def idle(self) -> None:
        self._grab()

    def next(self) -> Frame:
        self._grab()
        return _frame(self._capture)

    def take(self, trigger: Trigger) -> Frame | None:
        while time.monotonic() < trigger.deadline:
            if self._grab() - self._config.delay_ms / 1000 >= trigger.time:
                return _frame(self._capture)
        return None

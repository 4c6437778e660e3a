"""A folder in which a smart camera drops its files, as by FTP.

A file moves to working/ when it is taken, and to done/ when it has its result. So the folder itself
remembers what was inspected, across restarts.
"""

import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from models.errors import GyroscanError, UnreadableImage
from models.images.formats import SUFFIXES
from models.images.photo import Photo
from service.line.cameras.base import Frame, Source
from service.line.config import Folder
from service.line.links import DROPPED
from service.line.results import Trigger

WORKING, DONE = "working", "done"
POLL_SECONDS = 0.01  # Network shares give no events.
ABANDONED_SECONDS = 60  # A file that stays incomplete this long is taken, and gets an error.


@dataclass
class _Seen:
    first: float
    state: tuple[int, int]  # The time of its last change, and its size.
    since: float  # When it was first seen in that state.
    incomplete: bool = False


class WatchedFolder(Source):
    idle_seconds = 0.02

    def __init__(self, config: Folder, deadline: float | None) -> None:
        """With a PLC's `deadline`, a file that no trigger asks for is moved out of the way."""
        self._config, self._root, self._deadline = config, config.path, deadline
        self._seen: dict[Path, _Seen] = {}
        self._turns: deque[Path] = deque()
        self._started = False

    @contextmanager
    def connected(self) -> Iterator[None]:
        for name in (WORKING, DONE):
            (self._root / name).mkdir(exist_ok=True)
        if self._deadline is not None:  # Before the scan, so that those files count as old.
            self._recover()
        self._seen = {}
        self._scan()
        for seen in self._seen.values():
            seen.first = -math.inf  # It is no later trigger's.
        yield

    def _files(self) -> Iterator[Path]:
        def fail(error: OSError) -> None:
            if Path(error.filename) == self._root:
                raise error

        for folder, inner, names in self._root.walk(on_error=fail):
            own = (WORKING, DONE) if folder == self._root else ()
            inner[:] = [name for name in inner if name not in own and not name.startswith(".")]
            files = (folder / name for name in names if not name.startswith("."))
            yield from (file for file in files if file.suffix.lower() in SUFFIXES)

    def _scan(self) -> None:
        now, before, self._seen = time.monotonic(), self._seen, {}
        for file in self._files():
            with suppress(FileNotFoundError):
                seen, state = before.get(file), _state(file)
                if not seen or seen.state != state:
                    seen = _Seen(seen.first if seen else now, state, now)
                self._seen[file] = seen

    def _whole(self, file: Path) -> bytes | None:
        """An upload may pause for any time, so only the content can say that it is complete."""
        seen = self._seen[file]
        still = time.monotonic() - seen.since
        if still < self._config.settle_ms / 1000 or (seen.incomplete and still < ABANDONED_SECONDS):
            return None
        with suppress(FileNotFoundError):
            data = file.read_bytes()
            seen.incomplete = not seen.incomplete and _is_cut_short(data)
            if not seen.incomplete and _state(file) == seen.state:
                return data
        return None

    def _claim(self, file: Path, data: bytes) -> Frame:
        """Moves it at once, since the camera may use its name again."""
        working = file.rename(self._root / WORKING / _stamped(file))
        del self._seen[file]
        return Frame(data, name=file.name, done=lambda: self._put_away(working, working.name))

    def _put_away(self, file: Path, name: str) -> None:
        if self._config.keep:
            file.rename(self._root / DONE / name)
        else:
            file.unlink()

    def _recover(self) -> None:
        """Puts back the files that a crash left without a result."""
        if not self._started:
            for file in list((self._root / WORKING).iterdir()):
                own = self._root / file.name.partition("_")[2]
                file.rename(self._root / file.name if own.exists() else own)
        self._started = True

    def take(self, trigger: Trigger) -> Frame | None:
        """The file's name must hold the part's number. A late file could otherwise pass for it."""
        number = rf"(?<!\d)0*{trigger.part}(?!\d)"
        name = re.escape(self._config.name).replace(r"\*", ".*").replace(r"\{part\}", number)
        # A camera that the PLC triggers by wire may be a little ahead of the registers.
        earliest = trigger.time - (trigger.deadline - trigger.time)
        while time.monotonic() < trigger.deadline:
            self._scan()
            for file, seen in self._seen.items():
                own = seen.first >= earliest and any(
                    re.fullmatch(name, n) for n in (file.stem, file.name)
                )
                if own and (data := self._whole(file)) is not None:
                    return self._claim(file, data)
            time.sleep(POLL_SECONDS)
        return None

    def next(self) -> Frame | None:
        self._recover()
        if not self._turns:
            self._scan()
            self._turns.extend(sorted(self._seen, key=lambda file: (self._seen[file].state, file)))
        while self._turns:
            file = self._turns.popleft()
            if file in self._seen and (data := self._whole(file)) is not None:
                return self._claim(file, data)
        time.sleep(POLL_SECONDS)
        return None

    def sample(self) -> Frame | None:
        time.sleep(POLL_SECONDS)
        done = max((self._root / DONE).iterdir(), default=None)
        file = max(self._files(), key=_state, default=done)
        return Frame(file.read_bytes(), name=file.name) if file else None

    def idle(self) -> None:
        if self._deadline is None:
            return
        self._scan()
        for file, seen in self._seen.items():
            if time.monotonic() - seen.since > 2 * self._deadline:
                self._put_away(file, _stamped(file, "unasked_"))
                DROPPED.labels("file").inc()


def _state(file: Path) -> tuple[int, int]:
    found = file.stat()
    return found.st_mtime_ns, found.st_size


def _stamped(file: Path, note: str = "") -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S-%f}_{note}{os.fsdecode(os.fsencode(file.name)[-200:])}"


def _is_cut_short(data: bytes) -> bool:
    """By the service's own reader. Any other fault of the file is for the service to name."""
    try:
        Photo(data).samples(shrink=8)
    except GyroscanError as error:
        return isinstance(error, UnreadableImage)
    return False

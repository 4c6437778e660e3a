"""Versions of models in BentoML's store, and the active version of each name.

BentoML copies a model into place file by file. This module instead builds a version in a staging
folder on the same volume, and then renames the folder. So a crash or a full disk never leaves a
partial version.
"""

import os
import re
import secrets
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

lazy import bentoml
lazy import yaml

from models.errors import BadModel, GyroscanError, UnknownModel
from models.storage import checkpoint
lazy from models.pathology.segmenter import Segmenter
lazy from models.storage.model import Model
lazy from service.internals import write_model_record

LABEL = re.compile(r"[a-z0-9]([a-z0-9_.-]{0,61}[a-z0-9])?")
BENTO_FILE = "model.yaml"
FILES = (BENTO_FILE, checkpoint.MANIFEST, checkpoint.WEIGHTS, checkpoint.EVIDENCE)
# The prefix of staging folders. BentoML sees such a folder as a model name with no versions.
STAGING = "gyroscan-staging-"
ABANDONED_SECONDS = 3600
ACTIVE, LATEST = "active", "latest"
# Points to the version that was the newest at the last activation. Later versions are waiting for
# activation.
DECIDED = "decided"
STAMP = "%Y%m%d-%H%M%S-%f"


def check_name(name: str) -> str:
    if not LABEL.fullmatch(name) or name.startswith(STAGING):
        raise GyroscanError(
            f"{name!r} cannot name a model: use up to 63 lower-case letters and digits, "
            "with '-', '_' or '.' between them"
        )
    return name


@dataclass(frozen=True)
class Version:
    name: str
    version: str
    folder: Path

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"

    @property
    def created(self) -> datetime:
        """The time in the version label. An imported version may have it only in model.yaml."""
        with suppress(ValueError):
            return datetime.strptime(self.version[:19], STAMP).replace(tzinfo=UTC)
        with suppress(ValueError):
            return datetime.fromisoformat(str(self._record("creation_time"))).astimezone(UTC)
        return datetime.fromtimestamp(0, UTC)

    @property
    def notes(self) -> dict[str, str]:
        """`change` says how it was made, `parent` from which version, and `note` is the user's."""
        found = self._record("metadata")
        found = found if isinstance(found, dict) else {}
        return {key: str(found.get(key, "")) for key in ("change", "parent", "note")}

    def _record(self, key: str) -> Any:
        with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
            return yaml.safe_load((self.folder / BENTO_FILE).read_bytes())[key]
        return None

    def manifest(self, verify: bool = True) -> dict[str, Any]:
        return checkpoint.manifest(self.folder, str(self), verify)

    @property
    def is_segmenter(self) -> bool:
        return self.manifest(verify=False)["spec"].get("kind") == checkpoint.SEGMENTER

    def load(self) -> Model:
        if self.is_segmenter:
            raise GyroscanError(f"{self} is a segmenter: use it with `gyroscan segment --model`")
        return Model.load(self.folder, str(self))

    def load_segmenter(self) -> Segmenter:
        if not self.is_segmenter:
            raise GyroscanError(f"{self} is an inspection model, not a segmenter")
        return Segmenter.load(self.folder, str(self))


class Store:
    def __init__(self, root: Path | None = None) -> None:
        home = os.path.expandvars(os.environ.get("BENTOML_HOME") or "~/bentoml")
        self.root = (root or Path(home).expanduser() / "models").absolute()

    def names(self) -> list[str]:
        return sorted({file.parts[-3] for file in self.root.glob(f"*/*/{checkpoint.MANIFEST}")})

    def versions(self, name: str) -> list[Version]:
        """Oldest first."""
        files = self.root.glob(f"{check_name(name)}/*/{checkpoint.MANIFEST}")
        versions = (Version(name, file.parent.name, file.parent) for file in files)
        return sorted(versions, key=lambda version: (version.created, version.version))

    def find(self, reference: str) -> Version:
        """Resolves NAME to its active version, or NAME:VERSION. The version may be `latest`."""
        name, _, wanted = reference.partition(":")
        versions = self.versions(name)
        if not versions:
            known = ", ".join(self.names()) or "none; make one with `gyroscan fit`"
            raise UnknownModel(f"there is no model named {name}. Models: {known}")
        if wanted == LATEST:
            return versions[-1]
        wanted = wanted or self._read_pointer(name, ACTIVE) or versions[0].version
        for version in versions:
            if version.version == wanted:
                return version
        raise UnknownModel(f"{name} has no version {wanted}: see `gyroscan models list`")

    def to_change(self, reference: str) -> Version:
        """The version that a change starts from.

        This is like `find`, but a bare name gives the newest version if that is waiting for
        activation. A version is not waiting if it was rolled back, or if an older one was activated
        after it was stored.
        """
        found = self.find(reference)
        newest = self.versions(found.name)[-1]
        decided = ":" in reference or newest.version == self._read_pointer(found.name, DECIDED)
        return found if decided else newest

    def to_serve(self, references: str) -> list[str]:
        """Splits references at commas and spaces. If there are none, returns every name."""
        chosen = list(dict.fromkeys(references.replace(",", " ").split())) or self.names()
        if not chosen:
            raise UnknownModel(f"{self.root} holds no models: make one with `gyroscan fit`")
        if len({reference.partition(":")[0] for reference in chosen}) < len(chosen):
            raise GyroscanError("one service serves one version of each name")
        return chosen

    def run_folder(self, name: str) -> Path:
        """Where a long fit keeps its state until it ends."""
        return self.root.parent / "gyroscan-runs" / check_name(name)

    def require_room_for(self, name: str, segmenter: bool) -> None:
        """Fails if such a model could not be stored under this name."""
        with self._staging():
            self._require_same_kind(name, segmenter)

    def _require_same_kind(self, name: str, segmenter: bool) -> None:
        with suppress(BadModel):  # A damaged version can be replaced.
            if (earlier := self.versions(name)) and earlier[-1].is_segmenter != segmenter:
                raise GyroscanError(f"{name} names another kind of model: choose a new name")

    def is_active(self, version: Version) -> bool:
        try:
            return self.find(version.name) == version
        except UnknownModel:
            return False

    def activate(self, version: Version) -> None:
        self._write_pointer(version, ACTIVE)
        self._write_pointer(self.versions(version.name)[-1], DECIDED)

    def add(self, name: str, model: Model | Segmenter, **notes: str) -> Version:
        """See `Version.notes`."""

        # The new label must sort last, even if a version came from a machine with a fast clock.
        others = (version.created + timedelta(milliseconds=1) for version in self.versions(name))
        label = max([datetime.now(UTC), *others]).strftime(STAMP)[:-3] + secrets.token_hex(2)
        with self._staging() as staging:
            labels = {"app": "gyroscan", "preset": model.spec.preset}
            write_model_record(staging / BENTO_FILE, f"{name}:{label}", labels, notes)
            model.save(staging)
            return self._move_into_store(Version(name, label, staging))

    def export(self, version: Version, file: Path) -> None:
        """Writes a zip file, which `bentoml models import` can read too."""
        version.manifest()
        with replacing(file) as partial, zipfile.ZipFile(partial, "w") as archive:
            for name in FILES:
                archive.write(version.folder / name, name)

    def import_(self, file: Path, check: Callable[[Version], object]) -> Version:
        with self._staging() as folder:
            try:
                with zipfile.ZipFile(file) as archive:
                    archive.extractall(folder, FILES)
                tag = bentoml.Model.from_path(folder).tag
            except OSError:
                raise
            except Exception as error:  # The zip and YAML readers raise many kinds of exception.
                raise BadModel(f"{file} is not a whole export of a model: {error}") from None
            staged = Version(check_name(tag.name), check_name(tag.version or ""), folder)
            if staged.version in (ACTIVE, LATEST, DECIDED):
                raise GyroscanError(
                    f"{staged.version!r} has a meaning in the store, so it cannot label a version: "
                    f"change `version` in the {BENTO_FILE} inside {file}"
                )
            check(staged)
            if (self.root / staged.name / staged.version).exists():
                raise GyroscanError(f"{staged} is already in the store")
            return self._move_into_store(staged)

    def _move_into_store(self, staged: Version) -> Version:
        home = self.root / staged.name
        version = Version(staged.name, staged.version, home / staged.version)
        for file in FILES:
            _flush(staged.folder / file)
        _flush(staged.folder)
        self._require_same_kind(staged.name, staged.is_segmenter)
        earlier = self.versions(staged.name)
        if earlier and not self._read_pointer(staged.name, ACTIVE):
            # Pin the active version, so that an imported older version cannot replace it.
            self._write_pointer(earlier[0], ACTIVE)
        home.mkdir(exist_ok=True)
        staged.folder.rename(version.folder)
        if not earlier:
            self.activate(version)
        if not (home / LATEST).is_dir():  # Release 0.1 could import a version with that label.
            self._write_pointer(
                self.versions(staged.name)[-1], LATEST
            )  # For BentoML's own commands.
        return version

    def _read_pointer(self, name: str, pointer: str) -> str | None:
        file = self.root / name / pointer
        return file.read_text().strip() if file.is_file() else None

    def _write_pointer(self, version: Version, pointer: str) -> None:
        with replacing(self.root / version.name / pointer) as partial:
            partial.write_text(version.version)
            _flush(partial)
        _flush(self.root / version.name)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        for leftover in self.root.glob(f"{STAGING}*"):
            with suppress(OSError):
                if leftover.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                    shutil.rmtree(leftover)
        folder = self.root / f"{STAGING}{secrets.token_hex(8)}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. On success, it replaces `file` atomically."""
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Versions of models in BentoML's store, and which one of each name is active.

BentoML copies a model into place file by file. Here a version is built in a folder beside the
store and then renamed into it, so that a crash or a full disk leaves it whole or absent.
"""

import os
import re
import secrets
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models import checkpoint
from models.errors import BadModel, GyroscanError, UnknownModel

if TYPE_CHECKING:
    from models.model import Model
    from models.segmentation.segmenter import Segmenter

LABEL = re.compile(r"[a-z0-9]([a-z0-9_.-]{0,61}[a-z0-9])?")
BENTO_FILE = "model.yaml"
FILES = (BENTO_FILE, checkpoint.MANIFEST, checkpoint.WEIGHTS, checkpoint.EVIDENCE)
ABANDONED_SECONDS = 3600


def check_name(name: str) -> str:
    if not LABEL.fullmatch(name):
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

    def manifest(self, verify: bool = True) -> dict[str, Any]:
        return checkpoint.manifest(self.folder, str(self), verify)

    @property
    def is_segmenter(self) -> bool:
        return self.manifest(verify=False)["spec"].get("kind") == checkpoint.SEGMENTER

    def load(self) -> "Model":
        from models.model import Model  # Listing and exporting need no torch.

        if self.is_segmenter:
            raise GyroscanError(f"{self} is a segmenter: use it with `gyroscan segment --model`")
        return Model.load(self.folder, str(self))

    def load_segmenter(self) -> "Segmenter":
        from models.segmentation.segmenter import Segmenter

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
        return [Version(name, file.parent.name, file.parent) for file in sorted(files)]

    def find(self, reference: str) -> Version:
        """NAME for its active version, or NAME:VERSION, where the version may be `latest`."""
        name, _, wanted = reference.partition(":")
        versions = self.versions(name)
        if not versions:
            known = ", ".join(self.names()) or "none; make one with `gyroscan fit`"
            raise UnknownModel(f"there is no model named {name}. Models: {known}")
        if wanted == "latest":
            return versions[-1]
        pointer = self.root / name / "active"
        wanted = wanted or (
            pointer.read_text().strip() if pointer.exists() else versions[0].version
        )
        for version in versions:
            if version.version == wanted:
                return version
        raise UnknownModel(f"{name} has no version {wanted}: see `gyroscan models list`")

    def to_serve(self, references: str) -> list[str]:
        """The references, separated by commas or spaces, or else every name."""
        chosen = list(dict.fromkeys(references.replace(",", " ").split())) or self.names()
        if not chosen:
            raise UnknownModel(f"{self.root} holds no models: make one with `gyroscan fit`")
        if len({reference.partition(":")[0] for reference in chosen}) < len(chosen):
            raise GyroscanError("one service serves one version of each name")
        return chosen

    def run_folder(self, name: str, resume: bool) -> Path:
        """Where a long fit keeps its state. A fresh one starts with it empty."""
        folder = self.root.parent / "gyroscan-runs" / check_name(name)
        if not resume:
            shutil.rmtree(folder, ignore_errors=True)
        elif not folder.is_dir():
            raise GyroscanError(f"no unfinished fit of {name} is there to resume")
        return folder

    def is_active(self, version: Version) -> bool:
        try:
            return self.find(version.name) == version
        except UnknownModel:
            return False

    def activate(self, version: Version) -> None:
        self._point(version, "active")

    def add(self, name: str, model: "Model | Segmenter") -> Version:
        import bentoml
        from bentoml._internal.models import ModelStore

        # Sorting by name then sorts by age.
        label = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3] + secrets.token_hex(2)
        with self._staging() as staging:
            with bentoml.models.create(
                f"{check_name(name)}:{label}",
                labels={"app": "gyroscan", "preset": model.spec.preset},
                _model_store=ModelStore(staging),
            ):
                pass
            staged = Version(name, label, staging / name / label)
            model.save(staged.folder)
            return self._admit(staged)

    def export(self, version: Version, file: Path) -> None:
        """A zip file, which `bentoml models import` reads too."""
        version.manifest()
        with replacing(file) as partial, zipfile.ZipFile(partial, "w") as archive:
            for name in FILES:
                archive.write(version.folder / name, name)

    def import_(self, file: Path, check: Callable[[Version], object]) -> Version:
        import bentoml

        with self._staging() as staging:
            folder = staging / "model"
            try:
                with zipfile.ZipFile(file) as archive:
                    archive.extractall(folder, FILES)
                tag = bentoml.Model.from_path(folder).tag
            except OSError:
                raise
            except Exception as error:  # The zip and YAML readers have many kinds.
                raise BadModel(f"{file} is not a whole export of a model: {error}") from None
            staged = Version(check_name(tag.name), check_name(tag.version or ""), folder)
            check(staged)
            if (self.root / staged.name / staged.version).exists():
                raise GyroscanError(f"{staged} is already in the store")
            return self._admit(staged)

    def _admit(self, staged: Version) -> Version:
        home = self.root / staged.name
        version = Version(staged.name, staged.version, home / staged.version)
        for file in FILES:
            _flush(staged.folder / file)
        _flush(staged.folder)
        earlier = self.versions(staged.name)
        if earlier and _kinds_differ(earlier[-1], staged):
            raise GyroscanError(f"{staged.name} names another kind of model: choose a new name")
        if earlier and not (home / "active").exists():
            self.activate(earlier[0])  # So that an older import cannot take its place.
        home.mkdir(parents=True, exist_ok=True)
        staged.folder.rename(version.folder)
        if not earlier:
            self.activate(version)
        self._point(self.versions(staged.name)[-1], "latest")  # For BentoML's own commands.
        return version

    def _point(self, version: Version, pointer: str) -> None:
        with self._staging() as staging:
            (staging / pointer).write_text(version.version)
            _flush(staging / pointer)
            (staging / pointer).replace(self.root / version.name / pointer)
        _flush(self.root / version.name)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        area = self.root.parent / "gyroscan-staging"
        area.mkdir(parents=True, exist_ok=True)
        for left in area.iterdir():
            if left.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=area) as folder:
            yield Path(folder)


def _kinds_differ(one: Version, other: Version) -> bool:
    try:
        return one.is_segmenter != other.is_segmenter
    except BadModel:  # A damaged version must not block its own replacement.
        return False


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the file's place only once it is whole."""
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

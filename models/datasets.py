"""Finding images in folders as people keep them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from models.errors import BadFolder, UnreadableImage, naming
from models.images import SUFFIXES

_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
# Never skipped in silence: reading one fails with its name.
_UNSUPPORTED = {".gif", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef"}


def image_files(path: Path) -> list[Path]:
    """The file itself, or every image below a folder, in a stable order."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BadFolder(f"{path} does not exist")
    files = sorted(_walk(path))
    if not files:
        raise BadFolder(f"{path} holds no images (JPEG, PNG, BMP, TIFF, PGM/PPM or WebP)")
    return files


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back up the tree.
        return
    for entry in os.scandir(folder):
        path = Path(entry.path)
        if entry.name.startswith(_CLUTTER):
            continue
        if entry.is_dir():
            yield from _walk(path, above | {real})
        elif path.suffix.lower() in SUFFIXES | _UNSUPPORTED:
            yield path


@contextmanager
def opened(file: Path) -> Iterator[bytes]:
    """Yields the file's bytes, and puts its name in any error about them."""
    with naming(file):
        try:
            data = file.read_bytes()
        except OSError as error:
            raise UnreadableImage(error.strerror) from None
        yield data


@dataclass(frozen=True)
class Labelled:
    file: Path
    defective: bool
    mask: Path | None


def labelled_set(root: Path) -> list[Labelled]:
    """The images of test/good and test/KIND, with ground_truth/KIND/STEM_mask.* where it exists."""
    test, truth = root / "test", root / "ground_truth"
    if not test.is_dir():
        raise BadFolder(f"{root} has no test folder: expected test/good and test/KIND")
    masks = {
        mask.relative_to(truth).with_name(mask.stem.removesuffix("_mask")): mask
        for mask in (_walk(truth) if truth.is_dir() else ())
    }
    items = []
    for file in image_files(test):
        name = file.relative_to(test)
        if len(name.parts) == 1:
            raise BadFolder(f"{file} has no label: move it to test/good or test/KIND")
        defective = name.parts[0].lower() != "good"
        items.append(Labelled(file, defective, masks.get(name.with_name(name.stem))))
    return items

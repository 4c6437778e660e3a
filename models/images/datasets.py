"""Finds images, labels and masks in the common folder layouts."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models.errors import BadFolder, UnreadableImage, naming
from models.images.folder_names import holds_defects, holds_good_parts, holds_masks
from models.images.formats import SUFFIXES
from models.images.painted import marked_pixels
from models.images.photo import Photo

_SKIPPED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
# These files are listed, not skipped, so that reading one gives an error with its name.
_UNSUPPORTED = {".gif", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef"}
_MASK_ENDING = re.compile(r"[-_. ](mask|gt|label)([-_ ]?\d+)?$")


def image_files(path: Path) -> list[Path]:
    """The file itself, or all images below a folder, sorted. Leaves out the images' masks."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BadFolder(f"{path} does not exist")
    files, _ = _images_and_masks(_walk(path))
    if not files:
        raise BadFolder(f"{path} holds no images (JPEG, PNG, BMP, TIFF, PGM/PPM or WebP)")
    return files


def _walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # A symbolic link to a parent folder.
        return
    for entry in os.scandir(folder):
        path = Path(entry.path)
        if entry.name.startswith(_SKIPPED_PREFIXES):
            continue
        if entry.is_dir():
            yield from _walk(path, ancestors | {real})
        elif path.suffix.lower() in SUFFIXES | _UNSUPPORTED:
            yield path


def _key(file: Path) -> Path:
    return file.with_name(file.stem.lower())


def _image_keys(mask: Path) -> list[Path]:
    """The keys of the images that a mask may belong to.

    Both a_mask.png and a.jpg_mask.png belong to a.jpg.
    """
    name = _MASK_ENDING.sub("", mask.stem.lower())
    return [mask.parent / name, mask.parent / Path(name).stem]


def _images_and_masks(files: Iterable[Path]) -> tuple[list[Path], dict[Path, list[Path]]]:
    """Separates images from the masks in the same folder. Masks are listed by image key."""
    files = sorted(files)
    keys, images, masks = set(map(_key, files)), [], defaultdict(list)
    for file in files:
        owners = _image_keys(file) if _MASK_ENDING.search(file.stem.lower()) else []
        if owner := next((key for key in owners if key in keys), None):
            masks[owner].append(file)
        else:
            images.append(file)
    return images, masks


def masks_beside(image: Path) -> list[Path]:
    """The masks in the image's own folder, such as STEM_mask.png."""
    stem = image.stem.lower()
    near = (file for file in image.parent.iterdir() if file.name.lower().startswith(stem))
    return _images_and_masks(f for f in near if f.suffix.lower() in SUFFIXES)[1][_key(image)]


def good_images(root: Path) -> list[Path]:
    """The images to fit on. Raises an error if the names of subfolders suggest defects."""
    files = image_files(root)
    inner = {root / folder for file in files for folder in file.relative_to(root).parents[:-1]}
    folders = sorted(inner if root.is_dir() else ())
    good = [folder for folder in folders if holds_good_parts(folder.name)]
    # A folder next to ok/ usually holds one kind of defect. A test/ next to train/ usually holds
    # some defects too.
    labelled = {folder.parent for folder in good if "false" not in folder.name.lower()}
    split = {folder.parent for folder in folders if folder.name.lower() == "train"}
    for folder in folders:
        if (
            holds_defects(folder.name)
            or holds_masks(folder.name)
            or (folder.parent in labelled and folder not in good)
            or (folder.parent in split and folder.name.lower() == "test")
        ):
            best = [one for one in good if one.parent.name.lower() == "train"] or good
            best = best or [parent / "train" for parent in split]
            advice = " or ".join(map(str, best[:3])) or "a folder of good parts alone"
            raise BadFolder(f"{folder} may hold defects, to judge by the names: fit on {advice}")
    return files


@contextmanager
def opened(file: Path) -> Iterator[bytes]:
    """Yields the file's bytes. Adds the file's name to any GyroscanError in the block."""
    with naming(file):
        try:
            data = file.read_bytes()
        except OSError as error:
            raise UnreadableImage(error.strerror) from None
        yield data


def defect_pixels(masks: Sequence[Path], shape: tuple[int, ...]) -> np.ndarray:
    """The union of one image's masks: true on every pixel that any of them marks."""
    marked = np.zeros(shape, bool)
    for file in masks:
        with opened(file) as data:
            photo = Photo(data)
            if (photo.height, photo.width) != shape:
                raise BadFolder(f"it is not the size of its image, {shape[1]} x {shape[0]} px")
            marked |= marked_pixels(photo)
    return marked


@dataclass(frozen=True)
class Labelled:
    file: Path
    defective: bool
    masks: tuple[Path, ...]
    name: str = ""  # The file's path below test/.


def labelled_set(root: Path) -> list[Labelled]:
    """The images of test/good and test/KIND, each with its masks."""
    test = root / "test"
    if not test.is_dir():
        raise BadFolder(f"{root} has no test folder: expected test/good and test/KIND")
    # Maps each file in a mask folder, such as ground_truth/, to the same path under test/.
    places = {
        mask: test / mask.relative_to(folder)
        for folder in root.iterdir()
        if folder.is_dir() and holds_masks(folder.name)
        for mask in _walk(folder)
    }
    files = list(_walk(test))
    for file in files:
        folders = file.relative_to(test).parts[:-1]
        if any(map(holds_masks, folders)):
            places[file] = test.joinpath(*(f for f in folders if not holds_masks(f)), file.name)
    images, masks = _images_and_masks(file for file in files if file not in places)
    if not images:
        raise BadFolder(f"{test} holds no images")

    keys, unmatched = set(map(_key, images)), []
    for mask, place in sorted(places.items()):
        own_folder = place.parent.with_name(place.parent.name.lower())
        if owner := next((k for k in (own_folder, *_image_keys(place)) if k in keys), None):
            masks[owner].append(mask)
        else:
            unmatched.append(mask)
    items = [
        Labelled(f, _defective(f, test), tuple(masks[_key(f)]), f.relative_to(test).as_posix())
        for f in images
    ]
    if unmatched and not any(item.masks for item in items):
        raise BadFolder(
            f"{unmatched[0]} belongs to no test image: the mask of test/KIND/STEM.png is "
            "ground_truth/KIND/STEM_mask.png, or the files in ground_truth/KIND/STEM/"
        )
    return items


def _defective(file: Path, test: Path) -> bool:
    folders = file.relative_to(test).parts[:-1]
    if not folders:
        raise BadFolder(f"{file} has no label: move it to test/good or test/KIND")
    for name in folders:
        if holds_good_parts(name) or holds_defects(name):
            return holds_defects(name)
    return True

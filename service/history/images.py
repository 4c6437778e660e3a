"""The kept image files, in a folder or in S3-compatible storage."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from models.errors import GyroscanError, needs_extra
from service.history.errors import HistoryUnavailable, NotKept

S3 = "s3://"


def file_of(record: Mapping[Any, Any]) -> str:
    return f"{record['time']:%Y-%m-%d}/{record['id']}-{record['hash'][:8]}"


class Images:
    def __init__(self, where: str) -> None:
        self._root = where.rstrip("/")
        if where.startswith(S3):
            with needs_extra("shared-history"):
                import s3fs
            self._files = s3fs.S3FileSystem(use_listings_cache=False)
        elif "://" in where:
            raise GyroscanError("GYROSCAN_HISTORY_IMAGES is a folder, or s3://BUCKET/PREFIX")
        else:
            self._files = fsspec.filesystem("file", auto_mkdir=True)

    def write(self, name: str, image: bytes) -> None:
        with _faults():
            self._files.pipe_file(f"{self._root}/{name}", image)

    def read(self, name: str) -> bytes:
        with _faults(), suppress(FileNotFoundError):
            return self._files.cat_file(f"{self._root}/{name}")
        raise NotKept(f"the image file {name} is missing")

    def remove(self, names: Sequence[str]) -> None:
        with _faults():
            for name in names:
                with suppress(FileNotFoundError, NotADirectoryError):
                    self._files.rm_file(f"{self._root}/{name}")


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The S3 client has errors of many families.
        raise HistoryUnavailable(f"the history's image store fails: {error}") from None

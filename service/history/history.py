"""One history: its records and their images. The service and the command line both use this."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
import xxhash

from models.errors import GyroscanError
from service.history import queries, retention
from service.history.database import Database
from service.history.errors import NoHistory, NotKept
from service.history.images import Images, file_of
from service.history.records import MOST_IN_A_PAGE, Page, Record, Review, Search
from service.history.tables import column, inspections, trash
from service.history.writing import Row
from service.settings import Settings

IMAGE_SECONDS = 5


class History:
    def __init__(self, settings: Settings) -> None:
        """Checks the settings, and connects to nothing yet."""
        if not settings.history:
            raise NoHistory
        self.database = Database(settings.history.get_secret_value())
        folder = self.database.folder
        if not (images := settings.history_images or (folder and folder / "images")):
            raise GyroscanError(
                "with a database URL, GYROSCAN_HISTORY_IMAGES must name a folder that all "
                "replicas share, or s3://BUCKET/PREFIX"
            )
        self.images, self.max_pixels = Images(str(images)), settings.max_pixels

    def page(self, search: Search, limit: int, after: str | None = None) -> Page:
        with self.database.reading() as connection:
            return queries.page(connection, search, limit, after)

    def all(self, search: Search, after: str | None = None) -> Iterator[Record]:
        """Newest first."""
        page = self.page(search, MOST_IN_A_PAGE, after)
        yield from page.inspections
        while page.next:
            yield from (page := self.page(search, MOST_IN_A_PAGE, page.next)).inspections

    def record(self, id: int) -> Record:
        with self.database.reading() as connection:
            return _record(connection, id)

    def with_image(self, id: int) -> tuple[bytes, Record]:
        """A record is written a moment before its image. This waits for that moment."""
        recent = datetime.now(UTC) - timedelta(seconds=IMAGE_SECONDS)
        unwritten = sa.exists().where(
            column.id == id, column.image_bytes == 0, column.time > recent
        )
        for _ in range(10 * IMAGE_SECONDS):
            with self.database.reading() as connection:
                if not connection.scalar(sa.select(unwritten)):
                    break
            time.sleep(0.1)
        return self.image(record := self.record(id)), record

    def image(self, record: Record) -> bytes:
        """The bytes that were sent."""
        if not record.has_image:
            raise NotKept(f"the image of inspection {record.id} is not kept")
        image = self.images.read(name := file_of(vars(record)))
        if xxhash.xxh3_128_hexdigest(image) != record.hash:
            raise NotKept(f"the image file {name} is damaged")
        return image

    def review(self, id: int, review: Review | None) -> Record:
        """Sets the record's review, or takes it away."""
        with self.database.writing() as connection, retention.changing(connection, [id]):
            record = _record(connection, id)
            kind = record.regions[0].kind if record.regions else None
            if review:
                _require_box_in_frame(review, record)
                kind = None if review.mark == "good" else review.kind or kind
            values = {"mark": review and review.mark, "review": review and review.model_dump()}
            connection.execute(inspections.update().where(column.id == id), values | {"kind": kind})
            return _record(connection, id)

    def note_images(self, written: Sequence[tuple[Row, int]]) -> None:
        """Takes records, each with the size of the file that was written for it."""
        sizes = {row["id"]: size for row, size in written}
        with (
            self.database.writing() as connection,
            retention.changing(connection, [*sizes]) as kept,
        ):
            if kept:
                update = inspections.update().where(column.id == sa.bindparam("own"))
                connection.execute(update, [{"own": id, "image_bytes": sizes[id]} for id in kept])
            dropped = (row for row, _ in written if row["id"] not in kept)
            retention.discard(connection, list(map(file_of, dropped)))

    def prune(self, most_bytes: int, oldest: datetime) -> bool:
        """Takes one step towards these limits. Returns whether more may be needed."""
        with self.database.writing() as connection:
            dropped = retention.drop_some(connection, most_bytes, oldest)
            files = connection.scalars(sa.select(trash).limit(retention.STEP)).all()
        if files:
            self.images.remove(files)
            with self.database.writing() as connection:
                connection.execute(trash.delete().where(trash.c.file.in_(files)))
        return dropped or bool(files)


def _record(connection: sa.Connection, id: int) -> Record:
    if row := connection.execute(sa.select(inspections).where(column.id == id)).mappings().first():
        return Record.of(row)
    raise NotKept(f"the history has no inspection {id}")


def _require_box_in_frame(review: Review, record: Record) -> None:
    box, frame = review.box, record.frame
    if box and frame and (box.x + box.width > frame.width or box.y + box.height > frame.height):
        raise GyroscanError(f"the box lies outside the image's {frame.width} x {frame.height} px")

"""The newest part of each model, with a small picture. Most passes have no kept image to show."""

import base64
from contextlib import suppress

import sqlalchemy as sa
from pydantic import BaseModel, Field

from models.errors import GyroscanError
from models.scoring.drift import cause_of
from service.history.database import Database, upsert
from service.history.pictures import picture
from service.history.records import Part
from service.history.tables import latest
from service.history.writing import Row

SIDE = 960


class Latest(BaseModel):
    part: Part
    picture: str | None = Field(description="A JPEG in base 64. Null if it could not be read.")
    drift: dict[str, float] = Field(description="For each cause. Above 1 is past the limit.")
    drift_cause: str | None


def of(row: Row, image: bytes, drift: dict[str, float], max_pixels: int) -> Latest:
    part, shown = Part.of(row), None
    with suppress(GyroscanError):
        shown = base64.b64encode(picture(image, part, SIDE, max_pixels)).decode()
    return Latest(part=part, picture=shown, drift=drift, drift_cause=cause_of(drift))


def store(database: Database, model: str, newest: Latest) -> None:
    values = {"time": newest.part.time, "part": newest.model_dump(mode="json")}
    with database.writing() as connection:
        insert = upsert(connection, latest).values(model=model, **values)
        later = latest.c.time < insert.excluded.time  # Another worker may have a newer part.
        changes = {name: insert.excluded[name] for name in values}
        connection.execute(
            insert.on_conflict_do_update(index_elements=["model"], set_=changes, where=later)
        )


def read(connection: sa.Connection, model: str) -> Latest | None:
    found = connection.scalar(sa.select(latest.c.part).where(latest.c.model == model))
    return found and Latest.model_validate(found)

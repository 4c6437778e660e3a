"""What happened in a shift: counts, kinds and places of defects, and groups of like rejects."""

from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import sqlalchemy as sa
from pydantic import BaseModel, Field

from models.images.view import rotation
from models.scoring import kinds
from service.history import queries
from service.history.records import OUTCOMES, Details, Outcome, Record, Search
from service.history.tables import column, tallies

MOST_INTERVALS = 96
MOST_PLACES = MOST_GROUPED = 500  # Of the newest rejects.


class Interval(BaseModel):
    start: datetime
    counts: dict[Outcome, int]


class KindCount(BaseModel):
    kind: str | None = Field(description="Null for rejects of a model that was taught no kinds.")
    count: int


class Summary(BaseModel):
    counts: dict[Outcome, int]
    minutes: int = Field(description="The length of an interval.")
    intervals: list[Interval] = Field(description="Those that had any parts, oldest first.")
    kinds: list[KindCount] = Field(description="Of rejects not marked good. Most frequent first.")
    places: list[tuple[float, float]] = Field(
        description="Of the newest of those, from (0, 0) to (1, 1) on the upright part."
    )


class Groups(BaseModel):
    groups: list[list[Record]] = Field(description="Largest first, each from its most typical.")


def summary(connection: sa.Connection, model: str, since: datetime) -> Summary:
    """Counts start at the full minute."""
    period = tallies.c.model == model, tallies.c.minute >= int(since.timestamp() // 60)
    ends = (sa.select(end(tallies.c.minute)).where(*period) for end in (sa.func.min, sa.func.max))
    first, last = (connection.scalar(end) or 0 for end in ends)
    minutes = (last - first) // MOST_INTERVALS + 1
    step = ((tallies.c.minute - first) // minutes).label("step")
    query = sa.select(step, tallies.c.verdict, sa.func.sum(tallies.c.parts))
    query = query.where(*period)
    steps: dict[int, dict[Outcome, int]] = defaultdict(lambda: dict.fromkeys(OUTCOMES, 0))
    for index, verdict, parts in connection.execute(query.group_by("step", "verdict")):
        steps[index][verdict] = int(parts)

    (rejects,) = queries.conditions(connection, Search(model=model, verdict="reject", since=since))
    rejects.append(column.mark.is_distinct_from("good"))
    by_kind = sa.select(column.kind, sa.func.count().label("count")).where(*rejects)
    by_kind = by_kind.group_by(column.kind).order_by(sa.desc("count"), column.kind)
    newest = sa.select(column.details).where(*rejects).order_by(column.time.desc())
    details = map(Details.model_validate, connection.scalars(newest.limit(MOST_PLACES)))
    return Summary(
        counts={one: sum(counts[one] for counts in steps.values()) for one in OUTCOMES},
        minutes=minutes,
        intervals=[
            Interval(start=datetime.fromtimestamp(60 * (first + n * minutes), UTC), counts=steps[n])
            for n in sorted(steps)
        ],
        kinds=[KindCount(**row) for row in connection.execute(by_kind).mappings()],
        places=[place for one in details if (place := _place(one))],
    )


def _place(details: Details) -> tuple[float, float] | None:
    if not (details.regions and details.frame):
        return None
    box, (x, y, width, height, angle) = details.regions[0].box, details.frame.view
    offset = rotation(-angle) @ (box.x + box.width / 2 - x, box.y + box.height / 2 - y)
    return round(0.5 + offset[0] / width, 3), round(0.5 + offset[1] / height, 3)


def groups(connection: sa.Connection, search: Search) -> Groups:
    """The newest rejects that nobody has reviewed, of the fit that saw the newest one."""
    unreviewed = search.model_copy(update={"verdict": "reject", "mark": "none"})
    rows = [row for row in queries.rows(connection, unreviewed, MOST_GROUPED) if row["embedding"]]
    rows = [row for row in rows if row["embedding_space"] == rows[0]["embedding_space"]]
    points = np.array([np.frombuffer(row["embedding"], np.float16) for row in rows], np.float32)
    return Groups(groups=[[Record.of(rows[n]) for n in group] for group in kinds.groups(points)])

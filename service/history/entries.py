"""What the history takes from one request, and whether it keeps the image."""

import json
from datetime import UTC, datetime
from typing import Any

import numpy as np
import xxhash

from service.engine.engine import Inspected, Order
from service.history.records import Details, Frame, RawFormat
from service.history.tables import column
from service.history.writing import Entry, Row
from service.replies import ModelName, ScoreReply
from service.settings import Settings

MOST_REGIONS = 50
LONGEST_REASON = 300
ROW_BYTES = 450  # What a record takes in the table and its indexes, besides its details.
_EMPTY: Row = {name: None for name in column.keys() if name != "id"}  # noqa: SIM118


def of_verdict(route: str, order: Order, done: Inspected, settings: Settings) -> Entry:
    inspection, model = done.inspection, done.model
    reply, output = ScoreReply.of(inspection, model.name, done.cached), inspection.output
    levels = vars(model.inspector.spec.levels)
    details = Details(
        reason=reply.reason,
        threshold=reply.threshold,
        p_value=reply.p_value,
        scores=reply.scores,
        regions=reply.regions[:MOST_REGIONS],
        frame=Frame(
            width=output.width, height=output.height, view=output.arrays["view"].round(1).tolist()
        ),
        levels={name: value for name, value in levels.items() if value},
    )
    found: Row = {"verdict": reply.verdict, "score": reply.score, "hash": done.digest}
    if reply.regions:
        found["kind"] = reply.regions[0].kind
        if (embedding := model.inspector.embeddings(inspection)[0]) is not None:
            found["embedding"] = embedding.astype(np.float16).tobytes()
            found["embedding_space"] = model.feature_space
    keep = (
        reply.verdict != "pass"
        or reply.score > reply.threshold - settings.history_near_miss
        # By the hash, so that every route and replica makes the same choice.
        or int(done.digest[:8], 16) < settings.history_pass_share * 16**8
    )
    return Entry(_row(route, order, model.name, details, found), order.image if keep else None)


def of_failure(route: str, order: Order, model: ModelName | None, code: str, why: str) -> Entry:
    """The order's image is empty if none arrived."""
    digest = xxhash.xxh3_128_hexdigest(order.image) if order.image else None
    details = Details(code=code, reason=_storable(why[:LONGEST_REASON]))
    row = _row(route, order, model, details, {"verdict": "error", "hash": digest})
    return Entry(row, order.image or None)


def _row(route: str, order: Order, model: ModelName | None, details: Details, found: Row) -> Row:
    if raw := order.raw:
        details.raw = RawFormat(width=raw.width, height=raw.height, pixel_format=str(raw.format))
    stored: dict[str, Any] = details.model_dump(mode="json", exclude_defaults=True)
    return {
        **_EMPTY,
        **found,
        "time": datetime.now(UTC),
        "part_id": _storable(order.part_id),
        "lot": _storable(order.lot),
        "model": model and model.name,
        "version": model and model.version,
        "scored": route == "/score",
        "details": stored,
        "record_bytes": ROW_BYTES + len(json.dumps(stored)) + len(found.get("embedding", b"")),
    }


def _storable(text: str | None) -> str | None:
    """PostgreSQL cannot hold a zero byte."""
    return text and text.replace("\0", "\N{REPLACEMENT CHARACTER}")

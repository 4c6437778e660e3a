"""What is kept of each verdict: metrics, one line in the log, and fields in the trace."""

import asyncio
import logging

from opentelemetry import trace

from models.scoring.result import Inspection
from service import metrics
from service.engine.pipeline import AFTER_REPLY
from service.replies import ModelName

log = logging.getLogger("gyroscan")


def record(
    operation: str,
    inspection: Inspection,
    model: ModelName,
    part_id: str | None,
    cached: bool,
    seconds: float,
) -> None:
    route = f"/{operation}"
    fields = {
        "route": route,
        "part_id": part_id,
        "verdict": inspection.verdict,
        "reason": inspection.reason,
        "score": round(inspection.score, 4),
        "threshold": round(inspection.threshold, 4),
        "model": model.name,
        "version": model.version,
        "cached": cached,
        "ms": round(seconds * 1000, 2),
    }
    if (span := trace.get_current_span()).is_recording():
        span.set_attributes({f"gyroscan.{k}": v for k, v in fields.items() if v is not None})

    def write() -> None:
        metrics.VERDICTS.labels(model.name, route, inspection.verdict).inc()
        if operation == "score":
            metrics.SCORES.labels(model.name).observe(inspection.score)
        log.info("inspection", extra={"fields": fields})

    asyncio.get_running_loop().call_later(AFTER_REPLY, write)

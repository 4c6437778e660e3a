"""The state of each connection, and the line's own Prometheus metrics."""

import logging

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

REGISTRY = CollectorRegistry()
_SECONDS = [ms / 1000 for ms in (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)]

UP = Gauge("gyroscan_line_up", "1 while the link works", ["link"], registry=REGISTRY)
LOSSES = Counter("gyroscan_line_losses", "Times a link was lost", ["link"], registry=REGISTRY)
RESULTS = Counter("gyroscan_line_results", "Results", ["verdict", "fault"], registry=REGISTRY)
DROPPED = Counter("gyroscan_line_dropped", "What found no use", ["what"], registry=REGISTRY)
SECONDS = Histogram(
    "gyroscan_line_seconds", "Trigger to result", buckets=_SECONDS, registry=REGISTRY
)

log = logging.getLogger("gyroscan")


class Link:
    """A camera, the service, the PLC or the broker."""

    def __init__(self, name: str) -> None:
        self.name, self.tried = name, False
        self.fault: str | None = "not connected yet"
        UP.labels(name).set(0)
        LOSSES.labels(name)

    def works(self) -> None:
        if self.fault:
            log.info("%s: connected", self.name)
            UP.labels(self.name).set(1)
        self.fault, self.tried = None, True

    def fails(self, fault: str) -> None:
        if not (self.fault and self.tried):
            log.error("%s: %s", self.name, fault)
        if not self.fault:
            LOSSES.labels(self.name).inc()
            UP.labels(self.name).set(0)
        self.fault, self.tried = fault, True

"""Prometheus metrics, summed over a server's workers. No label takes text from a request."""

import os
from pathlib import Path

import psutil
from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

SHARED_FOLDER = os.environ.get("PROMETHEUS_MULTIPROC_DIR")  # By the workers of one service.
_SECONDS = [
    ms / 1000
    for ms in (0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500)
] + [1, 2.5, 5, 10, 30]
_SCORES = (-1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 7, 10, 20, 50)

REQUESTS = Counter("gyroscan_requests", "Replies sent", ["route", "status"])
ERRORS = Counter("gyroscan_errors", "Error replies", ["code"])
LATENCY = Histogram("gyroscan_request_seconds", "Request to reply", ["route"], buckets=_SECONDS)
STAGES = Histogram("gyroscan_stage_seconds", "Time in each stage", ["stage"], buckets=_SECONDS)
BATCH = Histogram(
    "gyroscan_batch_size", "Tiles a batch", ["model"], buckets=[2**n for n in range(7)]
)
QUEUE = Gauge("gyroscan_queue_depth", "Tiles waiting", ["model"], multiprocess_mode="livesum")
CACHE = Counter("gyroscan_cache_requests", "Cache look-ups: hit or miss", ["result"])
CACHE_FAULTS = Counter("gyroscan_cache_faults", "Cache calls that failed", ["fault"])
CACHE_UP = Gauge("gyroscan_cache_up", "0 while Redis does not answer", multiprocess_mode="livemin")
VERDICTS = Counter("gyroscan_verdicts", "Verdicts given", ["model", "route", "verdict"])
REPEATS = Counter("gyroscan_repeated_frames", "Frames that /score had seen before", ["model"])
SCORES = Histogram("gyroscan_score", "Scores given by /score", ["model"], buckets=_SCORES)
THRESHOLD = Gauge("gyroscan_threshold", "In use", ["model"], multiprocess_mode="livemostrecent")
MODEL = Gauge(
    "gyroscan_model_info", "1 if served", ["model", "version"], multiprocess_mode="livemax"
)
REFUSED = Gauge(
    "gyroscan_model_refused",
    "1 while the active version fails",
    ["model"],
    multiprocess_mode="livemax",
)
DRIFT = Gauge(
    "gyroscan_drift", "Above 1 is past the limit", ["model", "cause"], multiprocess_mode="livemax"
)
DRIFT_CAUSE = Gauge(
    "gyroscan_drift_cause",
    "1 for the likely cause",
    ["model", "cause"],
    multiprocess_mode="livemax",
)
HISTORY_LOST = Counter("gyroscan_history_lost", "What the history could not keep", ["what"])
HISTORY_UP = Gauge(
    "gyroscan_history_up", "0 while this work fails", ["work"], multiprocess_mode="livemin"
)
READY = Gauge("gyroscan_ready", "1 while every worker is ready", multiprocess_mode="livemin")


def exposition() -> bytes:
    if not SHARED_FOLDER:
        return generate_latest(REGISTRY)
    # A killed worker cannot retract its own gauges.
    for pid in {
        int(file.stem.rpartition("_")[2]) for file in Path(SHARED_FOLDER).glob("gauge_live*.db")
    }:
        if not psutil.pid_exists(pid):
            multiprocess.mark_process_dead(pid)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)

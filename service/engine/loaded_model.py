"""One loaded version of a model, of either kind."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self, get_args

from models.inspector import Inspector
from models.scoring.drift import cause_of
from models.scoring.output import NetworkOutput
from models.scoring.result import Verdict
from models.storage.model import Model
from service import metrics
from service.engine.batching import Batcher
from service.replies import ModelInfo, ModelName
from service.store import Version

DRIFT_EVERY = 20  # Frames between two updates of the drift metrics.


class LoadedModel(ABC):
    """A request keeps the version that it began with, even if another is activated meanwhile."""

    kind: ClassVar[str]

    def __init__(self, version: Version) -> None:
        self.version, self.users = version, 0
        self.name = ModelName(name=version.name, version=version.version)

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        self.users += 1
        try:
            yield self
        finally:
            self.users -= 1

    @abstractmethod
    def describe(self) -> ModelInfo: ...

    def self_test(self) -> None:  # noqa: B027  A segmenter has none.
        """Raises if the model no longer works."""


class LoadedInspector(LoadedModel):
    kind = "inspection model"

    def __init__(
        self, version: Version, model: Model, inspector: Inspector, batcher: Batcher
    ) -> None:
        super().__init__(version)
        self.inspector, self.batcher = inspector, batcher
        self._disc = model.spec.projection(model.evidence["embeddings"]).round(3).tolist()
        # Versions of one fit have the same projection, so their regions can be compared.
        projection = model.weights.get("projection.weight")
        self.feature_space = None if projection is None else zlib.crc32(projection.numpy().data)
        self._drift, self._frames = model.drift(), 0
        self._publish_drift()
        metrics.THRESHOLD.labels(version.name).set(inspector.threshold)
        # Counters that start at 0, so that Prometheus sees the first event as an increase.
        metrics.REPEATS.labels(version.name)
        for verdict in get_args(Verdict):
            metrics.VERDICTS.labels(version.name, "/score", verdict)

    def watch_drift(self, output: NetworkOutput, score: float) -> None:
        self._drift.add(output, score)
        self._frames += 1
        if self._frames % DRIFT_EVERY == 0:
            self._publish_drift()

    def _publish_drift(self) -> None:
        self.drift = strengths = self._drift.strengths()
        for cause, strength in strengths.items():
            metrics.DRIFT.labels(self.name.name, cause).set(strength)
            metrics.DRIFT_CAUSE.labels(self.name.name, cause).set(cause == cause_of(strengths))

    def describe(self) -> ModelInfo:
        spec, threshold = self.inspector.spec, self.inspector.threshold
        return ModelInfo(
            **self.name.model_dump(),
            preset=spec.preset,
            device=str(self.inspector.runner.device),
            threshold=threshold,
            false_reject_rate=spec.calibration.p_value(threshold),
            disc=self._disc,
            kinds=self.inspector.kinds.names if self.inspector.kinds else [],
        )

    def self_test(self) -> None:
        self.inspector.self_test()


class LoadedSegmenter(LoadedModel):
    kind = "segmenter"

    def __init__(self, version: Version) -> None:
        super().__init__(version)
        self.segmenter = version.load_segmenter()

    def describe(self) -> ModelInfo:
        spec = self.segmenter.spec
        return ModelInfo(
            **self.name.model_dump(), preset=spec.preset, device="cpu", clusters=spec.clusters
        )

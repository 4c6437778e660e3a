"""One loaded version of a model, of either kind."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

from models.inspector import Inspector
from models.scoring.drift import Drift, cause_of
from models.scoring.frames import NetworkOutput
from models.storage.model import Model
from service import metrics
from service.engine.batching import Batcher
from service.schemas import ModelInfo, ModelName
from service.store import Version

DRIFT_EVERY = 20


class LoadedModel:
    """One version of a model. A request keeps the station that it began with."""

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

    def describe(self) -> ModelInfo:
        raise NotImplementedError

    def check(self) -> None:
        """Raises if the model no longer works."""

    def close(self) -> None:
        pass


class LoadedInspector(LoadedModel):
    kind = "inspection model"

    def __init__(
        self, version: Version, model: Model, inspector: Inspector, batcher: Batcher
    ) -> None:
        super().__init__(version)
        self.inspector, self.batcher = inspector, batcher
        self._disc = model.spec.projection(model.evidence["embeddings"]).round(3).tolist()
        self._drift, self._frames = Drift(model.evidence), 0
        self._publish_drift()

    def watch(self, output: NetworkOutput) -> None:
        """Takes note of a new frame."""
        self._drift.add(output)
        self._frames += 1
        if self._frames % DRIFT_EVERY == 0:
            self._publish_drift()

    def _publish_drift(self) -> None:
        strengths = self._drift.strengths()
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
        )

    def check(self) -> None:
        self.inspector.check()

    def close(self) -> None:
        self.batcher.close()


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

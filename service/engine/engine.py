"""What the service does with an image. The raw routes and the BentoML APIs both call this."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from models.errors import Uninspectable
from models.images.encoding import png
from models.images.photo import Photo
from models.images.raw import Raw
from models.scoring import pictures
from models.scoring.result import Inspection
from service.engine.admission import Memory
from service.engine.cache import cache_for
from service.engine.errors import DeadlinePassed
from service.engine.loaded_model import LoadedInspector, LoadedModel, LoadedSegmenter
from service.engine.pipeline import BYTES_A_PIXEL, Pipeline, is_large
from service.engine.records import record
from service.engine.registry import Registry
from service.engine.repeats import Repeats
from service.engine.threads import Helpers, in_own_thread
from service.replies import EmbeddingOf, EmbedReply, MaskFormat, MaskReply, ModelName, ScoreReply
from service.settings import MIB, Settings

STOP_SECONDS = 5
SEGMENT_BYTES_A_PIXEL = 40


@dataclass(frozen=True)
class Order:
    """One image to inspect."""

    image: bytes
    model: str | None = None  # NAME or NAME:VERSION.
    part_id: str | None = None
    raw: Raw | None = None  # Set if the image is a camera's buffer and not a file.
    lot: str | None = None


@dataclass(frozen=True)
class Inspected:
    inspection: Inspection
    model: LoadedInspector
    cached: bool
    digest: str  # Of the image's bytes.


class Engine:
    def __init__(
        self, settings: Settings, registry: Registry, cores: int, segment_cores: int = 0
    ) -> None:
        self.registry, self._settings, self._cores = registry, settings, segment_cores or cores
        self._cache, self._helpers = cache_for(settings), Helpers(max(2, cores))
        self._memory = Memory(settings.memory_mib * MIB // 2)
        self._pipeline = Pipeline(
            self._cache, self._memory, self._helpers, settings.max_pixels, cores
        )
        self._repeats, self._segmenting = Repeats(self._cache), asyncio.Lock()
        # Is told each verdict, with the route. It must not wait for anything.
        self.on_verdict: Callable[[str, Order, Inspected], None] = lambda *_: None

    async def start(self) -> None:
        await self.registry.load()
        loops = self.registry.follow_store, self.registry.watch_health, self._cache.watch
        self._background = [asyncio.create_task(loop()) for loop in loops]

    async def stop(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.wait(self._background, timeout=STOP_SECONDS)

    async def score(self, order: Order) -> ScoreReply:
        async with self._inspect("score", order) as done:
            if not done.model.inspector.spec.rules.allow_repeats:
                self._repeats.count(done.model.name.name, done.inspection, order.part_id)
            return ScoreReply.of(done.inspection, done.model.name, done.cached, order.part_id)

    async def mask(self, order: Order, format: MaskFormat) -> tuple[bytes, Inspected]:
        """The content is a PNG, or JSON for that format."""
        async with self._inspect("mask", order) as done:
            _require_inspectable(done.inspection)
            pixels = done.inspection.mask.width * done.inspection.mask.height
            async with self._memory.lend(pixels * BYTES_A_PIXEL[True]):
                return await self._helpers.run(lambda: _draw(order, done, format), pixels), done

    async def embed(self, order: Order, of: EmbeddingOf) -> EmbedReply:
        async with self._inspect("embed", order) as done:
            _require_inspectable(done.inspection)
            spec, output = done.model.inspector.spec, done.inspection.output
            return EmbedReply(
                embedding=output.embedding(of).tolist(),
                curvature=spec.network.curvature,
                disc=spec.projection(output.embedding()).tolist(),
                model=done.model.name,
                cached=done.cached,
                part_id=order.part_id,
            )

    async def segment(self, order: Order) -> tuple[bytes, ModelName]:
        """A PNG of labels. Images take turns, since each one uses every core."""
        async with self._using(order, LoadedSegmenter) as (model, _):
            photo = await self._helpers.run(
                partial(Photo, order.image, self._settings.max_pixels, order.raw)
            )
            needed = photo.width * photo.height * SEGMENT_BYTES_A_PIXEL

            def labels() -> bytes:
                return pictures.label_png(model.segmenter.segment(photo))

            async with self._segmenting, self._memory.lend(needed):
                return await in_own_thread(labels, self._cores), model.name

    @asynccontextmanager
    async def _inspect(self, operation: str, order: Order) -> AsyncIterator[Inspected]:
        async with self._using(order, LoadedInspector) as (model, deadline):
            start, inspector = time.monotonic(), model.inspector
            digest = await self._pipeline.digest(order.image)
            output, cached = await self._pipeline.output(
                model, order.image, digest, order.raw, deadline
            )
            repeated = False
            if order.part_id and not inspector.spec.rules.allow_repeats:
                name = model.name.name
                repeated = await self._repeats.belongs_to_another(name, output, order.part_id)

            def judge() -> Inspection:
                inspection = inspector.judge(output, repeated)
                inspection.mask.regions  # noqa: B018  Finds them now, on the same thread.
                return inspection

            inspection = await self._helpers.run_if(is_large(output), judge)
            seconds = time.monotonic() - start
            record(operation, inspection, model.name, order.part_id, cached, seconds)
            done = Inspected(inspection, model, cached, digest)
            self.on_verdict(f"/{operation}", order, done)
            yield done

    @asynccontextmanager
    async def _using[M: LoadedModel](
        self, order: Order, kind: type[M]
    ) -> AsyncIterator[tuple[M, float]]:
        """Yields the model and the deadline. Work in the block stops when the deadline passes."""
        allowed_ms = self._settings.deadline_ms
        try:
            with self.registry.choose(order.model, kind).in_use() as model:
                async with asyncio.timeout(allowed_ms / 1000):
                    yield model, time.monotonic() + allowed_ms / 1000
        except TimeoutError:
            raise DeadlinePassed(
                f"the frame was not inspected within GYROSCAN_DEADLINE_MS, {allowed_ms} ms"
            ) from None


def _require_inspectable(inspection: Inspection) -> None:
    if inspection.reason:
        raise Uninspectable(inspection.reason)


def _draw(order: Order, done: Inspected, format: MaskFormat) -> bytes:
    mask = done.inspection.mask
    if format == "json":
        reply = MaskReply.of(done.inspection, done.model.name, done.cached, order.part_id)
        return reply.model_dump_json().encode()
    if format == "overlay":
        photo = Photo(order.image, mask.width * mask.height, order.raw)
        return png(pictures.overlay(mask, photo.pixels(done.model.inspector.spec.levels)))
    return png(mask.pixels() if format == "mask" else pictures.colours(mask.heat()))

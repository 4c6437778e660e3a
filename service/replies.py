"""The replies, as the OpenAPI document and `gyroscan score --json` give them."""

from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field

from models.scoring.result import Inspection, Verdict

if TYPE_CHECKING:
    from models.images import locator
    from models.scoring import masks

LONGEST_PART_ID = 200

MaskFormat = Literal["mask", "heatmap", "overlay", "json"]
EmbeddingOf = Literal["sp_vae", "svdd"]
PartId = Annotated[str | None, Field(description="The request's X-Part-Id.")]


def spreadsheet_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins with one of these signs as a formula."""
    return "'" * cell.lstrip().startswith(tuple("=+-@")) + cell


class ModelName(BaseModel):
    name: str
    version: str


class Box(BaseModel):
    """In the pixels of the sent image, turned upright; (0, 0) is its top left corner."""

    x: int
    y: int
    width: int
    height: int


class Millimetres(BaseModel):
    x: float
    y: float
    width: float
    height: float
    area: float


class Region(BaseModel):
    box: Box
    area: int = Field(description="Mask pixels in this region.")
    peak: float = Field(description="Its highest heat; 1 is the worst spot of a usual good part.")
    mm: Millimetres | None = Field(description="The same box and area, if the model has a scale.")
    kind: str | None = Field(description="A taught kind or `unknown`. Null if none was taught.")

    @classmethod
    def of(cls, found: masks.Region, scale: float | None, kind: str | None) -> Region:
        box = dict(zip(Box.model_fields, found.box, strict=True))
        mm = scale and Millimetres(
            **{key: n * scale for key, n in box.items()}, area=found.area * scale**2
        )
        return cls(box=Box(**box), area=found.area, peak=found.peak, mm=mm or None, kind=kind)


class Pose(BaseModel):
    """In the same pixels as the regions."""

    x: float = Field(description="Of the part's centre.")
    y: float
    angle: float = Field(description="Degrees clockwise from the model's standard pose.")
    outline: list[tuple[float, float]] = Field(description="A polygon: x and y of each corner.")

    @classmethod
    def of(cls, found: locator.Pose) -> Pose:
        x, y, angle = (round(value, 1) for value in (found.x, found.y, found.angle))
        return cls(x=x, y=y, angle=angle, outline=found.outline.round(1).tolist())


class Scores(BaseModel):
    """Each model alone, in deviations above good parts."""

    sp_vae: float
    svdd: float


class ScoreReply(BaseModel):
    verdict: Verdict
    reason: str | None = Field(description="Why the frame is uninspectable; otherwise null.")
    score: float = Field(description="Higher is worse. Above the threshold, the part is rejected.")
    threshold: float
    p_value: float = Field(description="The chance that a good part scores this high.")
    scores: Scores
    regions: list[Region] = Field(description="Worst first; empty unless rejected.")
    pose: Pose | None = Field(description="Null if the model locates no part, or found none.")
    model: ModelName
    cached: bool
    part_id: PartId

    @classmethod
    def of(
        cls, inspection: Inspection, model: ModelName, cached: bool, part_id: str | None = None
    ) -> ScoreReply:
        return cls(
            verdict=inspection.verdict,
            reason=inspection.reason,
            score=inspection.score,
            threshold=inspection.threshold,
            p_value=inspection.p_value,
            scores=Scores(**inspection.scores),
            regions=[
                Region.of(found, inspection.mm_per_pixel, kind)
                for found, kind in zip_longest(inspection.mask.regions, inspection.kinds)
            ],
            pose=Pose.of(pose) if (pose := inspection.output.pose) else None,
            model=model,
            cached=cached,
            part_id=part_id,
        )


class MaskReply(BaseModel):
    """`size` and `counts` are an uncompressed COCO run-length encoding."""

    size: tuple[int, int] = Field(description="Height, then width.")
    counts: list[int] = Field(description="Runs down each column in turn, zeros first.")
    verdict: Literal["pass", "reject"]
    model: ModelName
    cached: bool
    part_id: PartId

    @classmethod
    def of(
        cls, inspection: Inspection, model: ModelName, cached: bool, part_id: str | None
    ) -> MaskReply:
        return cls(
            size=(inspection.mask.height, inspection.mask.width),
            counts=inspection.mask.run_lengths(),
            verdict="pass" if inspection.verdict == "pass" else "reject",
            model=model,
            cached=cached,
            part_id=part_id,
        )


class EmbedReply(BaseModel):
    embedding: list[float]
    curvature: float = Field(description="Negative for the Poincaré ball.")
    disc: list[float] = Field(description="The frame's place on the model's Poincaré disc: x, y.")
    model: ModelName
    cached: bool
    part_id: PartId


class ModelInfo(ModelName):
    preset: str
    device: str
    threshold: float | None = None
    false_reject_rate: float | None = Field(default=None, description="Expected at this threshold.")
    disc: list[list[float]] | None = Field(
        default=None, description="Places of good training images."
    )
    kinds: list[str] = Field(default=[], description="The kinds of defect that it was taught.")
    clusters: int | None = Field(
        default=None, description="Of a segmenter, which has no threshold."
    )


class ModelsReply(BaseModel):
    models: list[ModelInfo]
    history: bool = Field(description="Whether the service keeps a history.")


class Fault(BaseModel):
    code: str = Field(description="Stable, for programs.")
    message: str = Field(description="The cause, for people.")


class ErrorReply(BaseModel):
    error: Fault


class Health(BaseModel):
    status: Literal["ok"] = "ok"

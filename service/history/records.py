"""A record, its review, and a search for records, as the API and the command line give them."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, Field, model_validator

from models.scoring.result import kind_name
from service.replies import Box, ModelName, Region, Scores

Outcome = Literal["pass", "reject", "uninspectable", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Mark = Literal["good", "bad"]
MOST_IN_A_PAGE = 1000


def _utc(time: datetime) -> datetime:
    """A time without a zone is this machine's."""
    if not 1970 < time.year < 9999:
        raise ValueError("its year is out of range")
    return time.astimezone(UTC)


Moment = Annotated[datetime, AfterValidator(_utc)]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]  # PostgreSQL cannot hold that character.


class RawFormat(BaseModel):
    width: int
    height: int
    pixel_format: str


class Frame(BaseModel):
    width: int
    height: int
    view: tuple[float, float, float, float, float] = Field(
        description="What was inspected: x and y of its centre, width, height, degrees clockwise."
    )


class Details(BaseModel):
    """What no search uses. It is stored as JSON, so a new field needs a default."""

    reason: str | None = Field(default=None, description="Why it is uninspectable, or failed.")
    code: str | None = Field(default=None, description="Of the error reply.")
    threshold: float | None = None
    p_value: float | None = None
    scores: Scores | None = None
    regions: list[Region] = []
    frame: Frame | None = None
    raw: RawFormat | None = Field(default=None, description="Set for a camera's raw frame.")
    levels: dict[str, Any] = Field(default={}, description="How the model read the image's values.")


class Review(BaseModel, extra="forbid"):
    mark: Mark
    kind: str | None = Field(default=None, description="The kind of defect.")
    box: Box | None = Field(default=None, description="Where the defect is.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mark == "good" and (self.kind or self.box):
            raise ValueError("a good part has no kind of defect and no box")
        if (box := self.box) and (min(box.x, box.y) < 0 or min(box.width, box.height) < 1):
            raise ValueError("a box lies in the image, and is at least one pixel wide and high")
        self.kind = kind_name(self.kind) if self.kind else None
        return self


class Part(Details):
    time: datetime
    part_id: str | None
    lot: str | None
    model: ModelName | None
    verdict: Outcome = Field(description="`error` if the request got no verdict.")
    score: float | None
    kind: str | None = Field(description="The reviewer's, or else that of the worst region.")
    hash: str | None = Field(description="XXH3, 128 bits, of the bytes that were sent.")

    @classmethod
    def of(cls, row: Any) -> Self:
        """From a row of the table, as a mapping."""
        model = row["model"] and ModelName(name=row["model"], version=row["version"])
        derived = {"model": model, "has_image": bool(row["image_bytes"])}
        return cls.model_validate({**row["details"], **row, **derived})


class Record(Part):
    id: int
    has_image: bool
    review: Review | None


class Page(BaseModel):
    inspections: list[Record] = Field(description="Newest first.")
    next: str | None = Field(description="Give it as `after` for the next page. Null at the end.")


class Search(BaseModel, frozen=True):
    part_id: Text | None = Field(default=None, description="The whole id.")
    lot: Text | None = Field(default=None, description="The whole name of the lot.")
    since: Moment | None = Field(default=None, description="From this time, in ISO 8601.")
    until: Moment | None = Field(default=None, description="Before this time.")
    verdict: Outcome | None = Field(default=None, description="`error`: it got no verdict.")
    kind: Text | None = Field(default=None, description="The kind of defect.")
    model: Text | None = Field(default=None, description="NAME or NAME:VERSION.")
    mark: Literal[Mark, "any", "none"] | None = Field(default=None, description="Of the review.")
    with_image: bool = Field(default=False, description="Only records whose image is kept.")

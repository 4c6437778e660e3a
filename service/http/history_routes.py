"""The routes of the history. They read it, and mark its records. None changes a model."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, ValidationError

from models.errors import describe_invalid
from service.history import live, pictures, queries, summary
from service.history.errors import HistoryUnavailable, NoHistory
from service.history.export import csv_text
from service.history.history import History
from service.history.records import MOST_IN_A_PAGE, Moment, Page, Record, Review, Search, Text
from service.http import openapi
from service.http.errors import BodyTooLarge
from service.http.parameters import NoParameters
from service.http.responses import json_response

PAGE = 50
WAIT_SECONDS = 30
LONGEST_REVIEW = 4096
# A refused upload is kept too, and may hold anything. No browser may run it or embed it elsewhere.
_INERT = {"X-Content-Type-Options": "nosniff", "Cross-Origin-Resource-Policy": "same-origin"}

router = APIRouter(prefix="/inspections", tags=["history"])
Id = Annotated[int, Path(ge=1, lt=2**63)]
# Few threads, so that browsing takes little from the line.
_queries, _drawing = ThreadPoolExecutor(2, "queries"), ThreadPoolExecutor(1, "pictures")


class Filters(Search, NoParameters, frozen=True): ...


class Listing(Filters, frozen=True):
    limit: int | None = Field(None, ge=1, le=MOST_IN_A_PAGE, description="50, or all for CSV.")
    after: str | None = Field(
        None, pattern=queries.CURSOR, description="The `next` of the page before."
    )
    format: Literal["json", "csv"] = Field("json", description="CSV has every page.")


class OfModel(NoParameters, frozen=True):
    model: Text = Field(description="The model's name.")


class Period(OfModel, frozen=True):
    since: Moment = Field(description="The start of the shift, in ISO 8601.")


class AsFile(NoParameters, frozen=True):
    as_file: bool = Field(False, description="Turns a raw frame into an image file.")


class Side(NoParameters, frozen=True):
    side: int = Field(1600, ge=16, le=4096, description="The most pixels along a side.")


class LatestReply(BaseModel):
    latest: live.Latest | None


def _takes(parameters: type[NoParameters], gives: str | None = None, **extra: Any) -> Any:
    responses = openapi.errors(400, 401, 403, 404, 413, 422, 503)
    if gives:
        responses[200] = {"content": {gives: openapi.FILE}}
    return {
        "openapi_extra": {"parameters": parameters.documented(), **extra},
        "responses": responses,
    }


def _history(request: Request) -> History:
    if recorder := request.app.state.recorder:
        return recorder.history
    raise NoHistory


async def _run[T](job: Callable[[], T], threads: ThreadPoolExecutor = _queries) -> T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(threads.submit(job)), WAIT_SECONDS)
    except TimeoutError:
        raise HistoryUnavailable(f"the history did not answer in {WAIT_SECONDS} s") from None


async def _read(request: Request, query: Callable[..., BaseModel], *arguments: Any) -> Response:
    history = _history(request)

    def read() -> Response:
        with history.database.reading() as connection:
            return json_response(query(connection, *arguments))

    return await _run(read)


@router.get("", response_model=Page, **_takes(Listing, "text/csv"))
async def inspections(request: Request) -> Response:
    """The records that match every given filter, newest first."""
    given, history = Listing.read(request), _history(request)
    if given.format == "json":
        return await _read(request, queries.page, given, given.limit or PAGE, given.after)
    await _run(lambda: history.page(given, 1))  # A fault must come before the status line.
    pieces = csv_text(islice(history.all(given, given.after), given.limit))

    async def stream() -> AsyncIterator[str]:
        while piece := await _run(lambda: next(pieces, "")):
            yield piece

    name = {"Content-Disposition": 'attachment; filename="inspections.csv"'}
    return StreamingResponse(stream(), media_type="text/csv", headers=name | _INERT)


@router.get("/summary", response_model=summary.Summary, **_takes(Period))
async def shift(request: Request) -> Response:
    """Counts, kinds of defect and their places, for one model since a given time."""
    given = Period.read(request)
    return await _read(request, summary.summary, given.model, given.since)


@router.get("/latest", response_model=LatestReply, **_takes(OfModel))
async def latest(request: Request) -> Response:
    """A model's newest part with a picture of it, and the drift."""
    model = OfModel.read(request).model
    return await _read(request, lambda connection: LatestReply(latest=live.read(connection, model)))


@router.get("/groups", response_model=summary.Groups, **_takes(Filters))
async def groups(request: Request) -> Response:
    """Rejects that nobody has reviewed, grouped by likeness."""
    return await _read(request, summary.groups, Filters.read(request))


@router.get("/{id}", **_takes(NoParameters))
async def inspection(request: Request, id: Id) -> Record:
    """One record."""
    NoParameters.read(request)
    return await _run(lambda: _history(request).record(id))


@router.get("/{id}/image", response_class=Response, **_takes(AsFile, "application/octet-stream"))
async def image(request: Request, id: Id) -> Response:
    """The bytes that were sent."""
    as_file, history = AsFile.read(request).as_file, _history(request)

    def read() -> bytes:
        sent, record = history.with_image(id)
        return pictures.as_file(sent, record) if as_file else sent

    return Response(await _run(read, _drawing), 200, _INERT, "application/octet-stream")


@router.get("/{id}/picture", response_class=Response, **_takes(Side, "image/jpeg"))
async def picture(request: Request, id: Id) -> Response:
    """The image as a browser can show it, whatever its format."""
    side, history = Side.read(request).side, _history(request)

    def draw() -> bytes:
        sent, record = history.with_image(id)
        return pictures.picture(sent, record, side, history.max_pixels)

    return Response(await _run(draw, _drawing), 200, _INERT, "image/jpeg")


_REVIEW = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Review"}}}}


@router.put("/{id}/review", **_takes(NoParameters, requestBody=_REVIEW | {"required": True}))
async def mark(request: Request, id: Id) -> Record:
    """Marks the part as good, or as bad with a kind and a place. Its record is then kept."""
    NoParameters.read(request)
    history, body = _history(request), b""
    async for piece in request.stream():
        if len(body := body + piece) > LONGEST_REVIEW:
            raise BodyTooLarge(f"a review is at most {LONGEST_REVIEW:,} bytes")
    try:
        review = Review.model_validate_json(body)
    except ValidationError as error:
        raise describe_invalid(error.errors()) from None
    return await _run(lambda: history.review(id, review))


@router.delete("/{id}/review", **_takes(NoParameters))
async def unmark(request: Request, id: Id) -> Record:
    """Takes the mark away."""
    NoParameters.read(request)
    return await _run(lambda: _history(request).review(id, None))

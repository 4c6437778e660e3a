"""The REST API. Its routes take the image as the raw body, which is the fastest way in."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from models.errors import GyroscanError, describe_invalid
from service import __version__, internals, metrics
from service.engine.engine import Engine, Inspected, Order
from service.engine.loaded_model import LoadedInspector, LoadedModel, LoadedSegmenter
from service.http import history_routes, openapi
from service.http.gate import error_reply, fault_reply
from service.http.openapi import takes_image
from service.http.parameters import EmbedParameters, ImageParameters, MaskParameters, NoParameters
from service.http.responses import json_response
from service.http.uploads import image_of, while_connected
from service.replies import (
    EmbedReply,
    Health,
    MaskFormat,
    MaskReply,
    ModelsReply,
    ScoreReply,
)

CONSOLE = Path(__file__).with_name("console")

api = FastAPI(
    title="gyroscan",
    summary="Visual inspection from photographs of good parts",
    version=__version__,
    docs_url=None,
    redoc_url=None,
    redirect_slashes=False,
    telemetry={"tracing": False, "metrics": False, "logs": False},
)


def _engine() -> Engine:
    return api.state.engine


def record_failure(route: str, scope: Scope, code: str, message: str) -> None:
    """For the history. The request may have failed before its image was read."""
    if recorder := api.state.recorder:
        named, model = QueryParams(scope["query_string"]).get("model"), None
        order = scope.get("order") or Order(b"", named, scope["part_id"], lot=scope["lot"])
        with suppress(GyroscanError):
            model = _engine().registry.choose(order.model, LoadedInspector)
        recorder.failed(route, order, model, code, message)


@asynccontextmanager
async def _order(
    request: Request, given: ImageParameters, kind: type[LoadedModel] = LoadedInspector
) -> AsyncIterator[Order]:
    raw = given.raw
    _engine().registry.choose(given.model, kind)  # Refuses a wrong name before the upload.
    async with api.state.uploads.receive(request) as body, while_connected(request):
        scope = request.scope
        scope["order"] = Order(image_of(body), given.model, scope["part_id"], raw, scope["lot"])
        yield scope["order"]


def mask_response(
    content: bytes, done: Inspected, format: MaskFormat, filename: str | None = None
) -> Response:
    headers = {
        "X-Verdict": done.inspection.verdict,
        "X-Model": str(done.model.version),
        "X-Cached": str(done.cached).lower(),
    }
    if filename:
        headers["Content-Disposition"] = f'inline; filename="{filename}"'
    media_type = "application/json" if format == "json" else "image/png"
    return Response(content, headers=headers, media_type=media_type)


@api.post("/score", response_model=ScoreReply, **takes_image(ImageParameters))
async def score(request: Request) -> Response:
    """The verdict on one frame. Only `pass` lets a part through."""
    async with _order(request, ImageParameters.read(request)) as order:
        return json_response(await _engine().score(order))


@api.post("/mask", response_model=MaskReply, **takes_image(MaskParameters, openapi.GIVES_PICTURE))
async def mask(request: Request) -> Response:
    """Where the defects are, at the frame's size. The mask is empty if the part passes."""
    async with _order(request, given := MaskParameters.read(request)) as order:
        return mask_response(*await _engine().mask(order, given.format), given.format)


@api.post("/embed", response_model=EmbedReply, **takes_image(EmbedParameters))
async def embed(request: Request) -> Response:
    """One point for the frame: the gyrobarycentre of its patches in that model's space."""
    async with _order(request, given := EmbedParameters.read(request)) as order:
        return json_response(await _engine().embed(order, given.of))


@api.post("/segment", response_class=Response, **takes_image(ImageParameters, openapi.GIVES_LABELS))
async def segment(request: Request) -> Response:
    """Regions of tissue, by a stored segmenter. For research, not for diagnosis."""
    async with _order(request, ImageParameters.read(request), LoadedSegmenter) as order:
        labels, used = await _engine().segment(order)
    headers = {"X-Model": f"{used.name}:{used.version}"}
    return Response(labels, headers=headers, media_type="image/png")


@api.get("/models", responses=openapi.errors(400, 401, 403))
async def models(request: Request) -> ModelsReply:
    """The loaded models."""
    NoParameters.read(request)
    loaded = [model.describe() for model in _engine().registry.current.values()]
    return ModelsReply(models=loaded, history=api.state.recorder is not None)


@api.get("/livez")
async def livez() -> Health:
    """The process answers."""
    return Health()


@api.get("/readyz", responses=openapi.errors(503))
async def readyz() -> Health:
    """Every model is warm and working. Redis is not needed."""
    _engine().registry.require_ready()
    return Health()


@api.get("/metrics", response_class=PlainTextResponse, responses=openapi.errors(401, 403))
async def prometheus() -> Response:
    """Prometheus metrics."""
    return Response(
        await asyncio.to_thread(metrics.exposition), media_type=CONTENT_TYPE_PLAIN_0_0_4
    )


@api.get("/docs", include_in_schema=False)
async def docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="gyroscan API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


@api.get("/", include_in_schema=False)
async def console() -> Response:
    policy = "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"
    return FileResponse(CONSOLE / "index.html", headers={"Content-Security-Policy": policy})


api.include_router(history_routes.router)
api.mount("/console", StaticFiles(directory=CONSOLE))
# BentoML ships Swagger UI, so the page needs nothing from the internet.
api.mount("/docs", StaticFiles(packages=[internals.SWAGGER_FILES]))
openapi.describe_key(api)


@api.exception_handler(GyroscanError)
@api.exception_handler(ClientDisconnect)
@api.exception_handler(Exception)
async def _fault(_: Request, error: Exception) -> Response:
    return fault_reply(error)


@api.exception_handler(RequestValidationError)
async def _bad_path(_: Request, error: RequestValidationError) -> Response:
    return fault_reply(describe_invalid(error.errors()))


@api.exception_handler(HTTPException)
async def _no_such_route(_: Request, error: HTTPException) -> Response:
    code = HTTPStatus(error.status_code).name.lower()
    reply = error_reply(error.status_code, code, f"{error.detail}: /docs lists the routes")
    reply.headers.update(error.headers or {})
    return reply

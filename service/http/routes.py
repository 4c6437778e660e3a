"""The REST API."""

import asyncio
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from models.errors import GyroscanError, Uninspectable
from models.images.photo import Photo
from models.scoring import pictures
from service import __version__, metrics
from service.engine.engine import Inspected, Worker
from service.engine.loaded_model import LoadedSegmenter
from service.http import openapi
from service.http.gate import error_reply, fault_reply
from service.schemas import EmbedReply, Health, MaskReply, ModelsReply, ScoreReply

Model = Annotated[str | None, Query(description="Needed when several models are loaded.")]
CONSOLE = Path(__file__).with_name("console")
MaskFormat = Literal["mask", "heatmap", "overlay", "json"]

api = FastAPI(
    title="gyroscan",
    summary="Visual inspection from photographs of good parts",
    version=__version__,
    docs_url=None,
    redoc_url=None,
    redirect_slashes=False,
    telemetry={"tracing": False, "metrics": False, "logs": False},
)


def _worker(request: Request) -> Worker:
    """Refuses a parameter that would be ignored, such as a threshold."""
    if request.scope["query_string"]:
        known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
        for name in request.query_params:
            if name not in known or len(request.query_params.getlist(name)) > 1:
                raise GyroscanError(
                    f"the parameter {name!r} is unknown or repeated: "
                    f"{request.scope['path']} takes {', '.join(known) or 'none'}"
                )
    return api.state.worker


def _json(reply: BaseModel, headers: dict[str, str] | None = None) -> Response:
    """Spares FastAPI from validating and copying what is already the right type."""
    return Response(reply.model_dump_json(), headers=headers, media_type="application/json")


def _require_inspectable(result: Inspected) -> None:
    if result.inspection.reason:
        raise Uninspectable(result.inspection.reason)


@api.post("/score", response_model=ScoreReply, **openapi.TAKES_IMAGE)
async def score(request: Request, model: Model = None) -> Response:
    """The verdict on one frame. Only `pass` lets a part through."""
    async with _worker(request).inspect(request, model) as result:
        name = result.station.name
        return _json(ScoreReply.of(result.inspection, name, result.cached, result.part_id))


@api.post("/mask", response_model=MaskReply, **openapi.GIVES_PICTURE)
async def mask(
    request: Request,
    format: MaskFormat = "mask",
    model: Model = None,
) -> Response:
    """Where the defects are, at the frame's size. The mask is empty if the part passes."""
    worker = _worker(request)
    async with worker.inspect(request, model) as result:
        _require_inspectable(result)
        return await worker.pipeline.draw(result.inspection.output, lambda: _draw(result, format))


def _draw(result: Inspected, format: MaskFormat) -> Response:
    found, model = result.inspection.mask, result.station.name
    headers = {
        "X-Verdict": result.inspection.verdict,
        "X-Model": str(result.station.version),
        "X-Cached": str(result.cached).lower(),
    }
    if format == "json":
        reply = MaskReply(
            size=(found.height, found.width),
            counts=found.run_lengths(),
            verdict="pass" if result.inspection.verdict == "pass" else "reject",
            model=model,
            cached=result.cached,
            part_id=result.part_id,
        )
        return _json(reply, headers)
    if format == "overlay":
        photo = Photo(result.image, found.width * found.height)
        frame = photo.decode(result.station.inspector.spec.levels)
        pixels = pictures.overlay(found, np.asarray(frame))
    else:
        pixels = found.pixels() if format == "mask" else pictures.colours(found.heat())
    return Response(pictures.png(pixels), headers=headers, media_type="image/png")


@api.post("/embed", response_model=EmbedReply, **openapi.TAKES_IMAGE)
async def embed(
    request: Request,
    of: Literal["sp_vae", "svdd"] = "sp_vae",
    model: Model = None,
) -> Response:
    """One point for the frame: the gyrobarycentre of its patches in that model's space."""
    async with _worker(request).inspect(request, model) as result:
        _require_inspectable(result)
        spec, arrays = result.station.inspector.spec, result.inspection.output.arrays
        reply = EmbedReply(
            embedding=arrays[f"{of}_embedding"].tolist(),
            curvature=spec.network.curvature,
            disc=spec.projection(arrays["sp_vae_embedding"]).tolist(),
            model=result.station.name,
            cached=result.cached,
            part_id=result.part_id,
        )
        return _json(reply)


@api.post("/segment", response_class=Response, **openapi.GIVES_LABELS)
async def segment(request: Request, model: Model = None) -> Response:
    """Regions of tissue, by a stored segmenter. For research, not for diagnosis."""
    worker = _worker(request)
    async with worker.receive(request, model, LoadedSegmenter) as (station, image):
        labels = await worker.pipeline.segment(station.segmenter, image)
        return Response(labels, headers={"X-Model": str(station.version)}, media_type="image/png")


@api.get("/models", responses=openapi.errors(400, 401, 403))
async def models(request: Request) -> ModelsReply:
    """The loaded models."""
    return ModelsReply(
        models=[station.describe() for station in _worker(request).stations.current.values()]
    )


@api.get("/livez")
async def livez() -> Health:
    """The process answers."""
    return Health()


@api.get("/readyz", responses=openapi.errors(503))
async def readyz() -> Health:
    """Every model is warm and working. Redis is not needed."""
    api.state.worker.stations.require_ready()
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


api.mount("/console", StaticFiles(directory=CONSOLE))
# BentoML ships Swagger UI, so the page needs nothing from the internet.
api.mount("/docs", StaticFiles(packages=[("bentoml._internal.server", "static_content")]))
openapi.describe_key(api)


@api.exception_handler(GyroscanError)
async def _own_error(_: Request, error: GyroscanError) -> Response:
    return fault_reply(error)


@api.exception_handler(RequestValidationError)
async def _bad_parameter(_: Request, error: RequestValidationError) -> Response:
    causes = "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    return fault_reply(GyroscanError(causes))


@api.exception_handler(HTTPException)
async def _no_such_route(_: Request, error: HTTPException) -> Response:
    code = HTTPStatus(error.status_code).name.lower()
    reply = error_reply(error.status_code, code, f"{error.detail}: /docs lists the routes")
    reply.headers.update(error.headers or {})
    return reply


@api.exception_handler(ClientDisconnect)
async def _client_left(*_: object) -> Response:
    return Response(status_code=499)  # Nobody reads it, but the metrics count it.


@api.exception_handler(Exception)
async def _failure(*_: object) -> Response:
    return error_reply(500, "internal_error", "the service failed; its log has the cause")

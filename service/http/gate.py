"""What every request passes first: the access rule, the part's id, errors and counters."""

import json
import logging
import time
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.errors import GyroscanError, Uninspectable
from service import metrics
from service.http.access import Access
from service.http.errors import CLIENT_LEFT, status_of
from service.http.paths import INSPECTING, OPEN, OPEN_FOLDERS, route_label
from service.replies import LONGEST_PART_ID
from service.settings import Settings

PART_ID, LOT = b"x-part-id", b"x-lot"
INTERNAL_ERROR = {"code": "internal_error", "message": "the service failed; its log has the cause"}
# These requests get no record. Anyone could otherwise fill the history, and push real parts out.
STRANGERS = (401, 403, 405)
EXPECTED = (GyroscanError, ClientDisconnect)  # These need no traceback in the log.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

OnFailure = Callable[[str, Scope, str, str], None]  # Takes the route, a code and a message.

log = logging.getLogger("gyroscan")


def error_reply(status: int, code: str, message: str) -> JSONResponse:
    metrics.ERRORS.labels(code).inc()
    return JSONResponse({"error": {"code": code, "message": message}}, status, _HEADERS.get(status))


def fault_reply(error: Exception) -> Response:
    """The reply for any exception, on the raw routes and on the BentoML APIs."""
    if isinstance(error, GyroscanError):
        return error_reply(status_of(error), error.code, str(error))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    return error_reply(500, **INTERNAL_ERROR)


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:  # Browsers and Python's http.client send Latin-1.
        return value.decode("latin-1")


class Gate:
    """Gives the routes scope["part_id"] and scope["lot"]."""

    def __init__(self, app: ASGIApp, settings: Settings, on_failure: OnFailure) -> None:
        self._app, self._access, self._on_failure = app, Access(settings), on_failure
        self._open = OPEN - {"/metrics"} if settings.private_metrics else OPEN

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, body, path = time.perf_counter(), 500, b"", scope["path"]
        headers: dict[bytes, bytes] = dict(scope["headers"])
        part_id, lot = (_text(headers.get(name, b"").strip()) for name in (PART_ID, LOT))
        scope["part_id"] = part_id[:LONGEST_PART_ID] or None
        scope["lot"] = lot[:LONGEST_PART_ID] or None

        async def sending(message: Message) -> None:
            nonlocal status, body
            status, body = message.get("status", status), message.get("body", b"")
            if "status" in message and 0 < len(part_id) <= LONGEST_PART_ID:
                message["headers"] = [*message["headers"], (PART_ID, headers[PART_ID].strip())]
            await send(message)

        try:
            if path not in self._open and not path.startswith(OPEN_FOLDERS):
                self._access.require(_client_address(scope), headers)
            for name, value in (("X-Part-Id", part_id), ("X-Lot", lot)):
                if len(value) > LONGEST_PART_ID:
                    raise GyroscanError(f"{name} is longer than {LONGEST_PART_ID} characters")
            await self._app(scope, receive, sending)
        except EXPECTED as fault:
            await fault_reply(fault)(scope, receive, sending)
        except Exception:  # The app has sent its 500.
            log.exception("A request failed")
        route, seconds = route_label(path), time.perf_counter() - start
        metrics.REQUESTS.labels(route, status).inc()
        metrics.LATENCY.labels(route).observe(seconds)
        if route in INSPECTING and status != 200:
            error = _error_of(status, body)
            if error["code"] != Uninspectable.code:  # The engine has recorded that verdict.
                _log_failure(route, scope["part_id"], status, error, seconds)
                if status not in STRANGERS:
                    self._on_failure(route, scope, error["code"], error["message"])
        scope.pop("order", None)  # A connection keeps its last scope, and this holds the image.


def _client_address(scope: Scope) -> str:
    """A Unix socket has a path and no port. Its client is on this machine."""
    if (server := scope.get("server")) and server[1] is None:
        return "127.0.0.1"
    return (scope.get("client") or [""])[0]


def _error_of(status: int, body: bytes) -> dict[str, str]:
    if status == CLIENT_LEFT:
        return {"code": "client_left", "message": "the client hung up"}
    # After a 500, there may be no reply to read.
    return INTERNAL_ERROR if status == 500 else json.loads(body)["error"]


def _log_failure(
    route: str, part_id: str | None, status: int, error: dict[str, str], seconds: float
) -> None:
    fields = {
        "route": route,
        "part_id": part_id,
        "verdict": None,
        "status": status,
        "code": error["code"],
        "reason": error["message"][:300],
        "ms": round(seconds * 1000, 2),
    }
    log.warning("not inspected", extra={"fields": fields})

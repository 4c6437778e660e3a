"""What every request passes first: the access rule, the part's id, errors and counters."""

import json
import logging
import time

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.errors import GyroscanError, Uninspectable
from service import metrics
from service.http.access import Access
from service.http.errors import CLIENT_LEFT, status_of
from service.http.paths import INSPECTING, OPEN, OPEN_FOLDERS, ROUTE_LABELS
from service.replies import LONGEST_PART_ID
from service.settings import Settings

PART_ID = b"x-part-id"
INTERNAL_ERROR = {"code": "internal_error", "message": "the service failed; its log has the cause"}
EXPECTED = (GyroscanError, ClientDisconnect)  # These need no traceback in the log.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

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
    """Gives the routes scope["part_id"]."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._access = app, Access(settings)
        self._open = OPEN - {"/metrics"} if settings.private_metrics else OPEN

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, body, path = time.perf_counter(), 500, b"", scope["path"]
        headers: dict[bytes, bytes] = dict(scope["headers"])
        part_id = _text(headers.get(PART_ID, b"").strip())
        scope["part_id"] = part_id[:LONGEST_PART_ID] or None

        async def sending(message: Message) -> None:
            nonlocal status, body
            status, body = message.get("status", status), message.get("body", b"")
            if "status" in message and 0 < len(part_id) <= LONGEST_PART_ID:
                message["headers"] = [*message["headers"], (PART_ID, headers[PART_ID].strip())]
            await send(message)

        try:
            if path not in self._open and not path.startswith(OPEN_FOLDERS):
                self._access.require(_client_address(scope), headers)
            if len(part_id) > LONGEST_PART_ID:
                raise GyroscanError(f"X-Part-Id is longer than {LONGEST_PART_ID} characters")
            await self._app(scope, receive, sending)
        except EXPECTED as error:
            await fault_reply(error)(scope, receive, sending)
        except Exception:  # The app has sent its 500.
            log.exception("A request failed")
        route, seconds = ROUTE_LABELS.get(path, "other"), time.perf_counter() - start
        metrics.REQUESTS.labels(route, status).inc()
        metrics.LATENCY.labels(route).observe(seconds)
        if route in INSPECTING and status != 200:
            _log_failure(route, scope["part_id"], status, body, seconds)


def _client_address(scope: Scope) -> str:
    """A Unix socket has a path and no port. Its client is on this machine."""
    if (server := scope.get("server")) and server[1] is None:
        return "127.0.0.1"
    return (scope.get("client") or [""])[0]


def _log_failure(route: str, part_id: str | None, status: int, body: bytes, seconds: float) -> None:
    if status == CLIENT_LEFT:
        error = {"code": "client_left", "message": "the client hung up"}
    elif status == 500:  # There may be no reply to read.
        error = INTERNAL_ERROR
    else:
        error = json.loads(body)["error"]
    if error["code"] == Uninspectable.code:  # The engine has logged that verdict.
        return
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

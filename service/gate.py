"""What every request passes first: the access rule, the one error shape, and the counters."""

import hmac
import ipaddress
import logging
import time
from functools import lru_cache

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.errors import GyroscanError
from service import metrics
from service.errors import Forbidden, Unauthorized, status_of
from service.settings import Settings

GUARDED = {"/score", "/mask", "/embed", "/segment", "/models"}
OPEN = {"/", "/livez", "/readyz", "/docs", "/openapi.json", "/metrics"}
PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

log = logging.getLogger("gyroscan")


def error_reply(status: int, code: str, message: str) -> JSONResponse:
    metrics.ERRORS.labels(code).inc()
    return JSONResponse({"error": {"code": code, "message": message}}, status, _HEADERS.get(status))


def fault_reply(error: GyroscanError) -> JSONResponse:
    return error_reply(status_of(error), error.code, str(error))


@lru_cache(maxsize=256)
def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._trusted = app, settings.trusted_network
        self._key = (
            settings.api_key.get_secret_value().strip().encode() if settings.api_key else None
        )
        self._open = OPEN - {"/metrics"} if settings.private_metrics else OPEN

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, path = time.perf_counter(), 500, scope["path"]

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if path not in self._open and not path.startswith(("/docs/", "/console/")):
                self._admit(scope)
            await self._app(scope, receive, sending)
        except GyroscanError as error:
            await fault_reply(error)(scope, receive, sending)
        except Exception:  # The app has sent its 500.
            log.exception("A request failed")
        route = path if path in GUARDED or path in OPEN else "other"
        metrics.REQUESTS.labels(route, status).inc()
        metrics.LATENCY.labels(route).observe(time.perf_counter() - start)

    def _admit(self, scope: Scope) -> None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if self._key is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not (
                token
                and scheme.lower() == b"bearer"
                and hmac.compare_digest(token.strip(), self._key)
            ):
                raise Unauthorized("send the service's key as 'Authorization: Bearer KEY'")
        elif not self._trusted:
            forwarded = any(name.startswith(PROXY_HEADERS) for name in headers)
            if forwarded or not _is_loopback((scope.get("client") or [""])[0]):
                raise Forbidden(
                    "without a key, only direct clients on this machine are served: "
                    "set GYROSCAN_API_KEY, or GYROSCAN_TRUSTED_NETWORK=true"
                )

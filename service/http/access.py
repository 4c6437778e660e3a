"""Access control. If a key is set, it is required. Otherwise only direct local clients get in."""

import hmac
import ipaddress
import re
import socket
from functools import lru_cache

from service.http.errors import Forbidden, Unauthorized
from service.settings import Settings

Headers = dict[bytes, bytes]

PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")


@lru_cache(maxsize=256)
def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=256)
def _names_this_machine(host: bytes) -> bool:
    """Checks the Host header against DNS rebinding.

    A web page can point its own domain name at this machine. It then counts as the same origin.
    """
    name = re.sub(r":\d*$", "", host.decode("latin-1").lower()).strip("[]").removesuffix(".")
    own = "", "localhost", "0.0.0.0", "::", socket.gethostname().lower()
    return name in own or name.endswith(".localhost") or _is_loopback(name)


def _from_another_site(headers: Headers) -> bool:
    """Detects cross-origin requests. Browsers send an Origin header, and other clients do not."""
    origin = headers.get(b"origin")
    if origin is None or headers.get(b"sec-fetch-site") == b"same-origin":
        return False
    host = headers.get(b"x-forwarded-host") or headers.get(b"host")
    return origin.lower().partition(b"://")[2] != (host or b"?").lower()


class Access:
    def __init__(self, settings: Settings) -> None:
        key, self._trusted = settings.api_key, settings.trusted_network
        self._key = key.get_secret_value().strip().encode() if key else None

    def require(self, client: str, headers: Headers) -> None:
        """`client` is the address that the connection came from."""
        if self._key is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            right = token and hmac.compare_digest(token.strip(), self._key)
            if not right or scheme.lower() != b"bearer":
                raise Unauthorized("send the service's key as 'Authorization: Bearer KEY'")
        elif _from_another_site(headers):
            raise Forbidden(
                "without a key, a web page of another Origin is not served: set GYROSCAN_API_KEY"
            )
        elif not self._trusted and (
            any(name.startswith(PROXY_HEADERS) for name in headers)
            or not _is_loopback(client)
            or not _names_this_machine(headers.get(b"host", b""))
        ):
            raise Forbidden(
                "without a key, only direct clients on this machine are served, with localhost as "
                "the Host: set GYROSCAN_API_KEY, or GYROSCAN_TRUSTED_NETWORK=true"
            )

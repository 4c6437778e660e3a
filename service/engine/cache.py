"""Caches network outputs, in Redis or in this process. A cache failure counts as a miss."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from cachetools import TTLCache
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from models.errors import GyroscanError
from service import metrics
from service.settings import MIB, Settings

CONNECTIONS = 16
PROBE_SECONDS = 0.25
CHECKSUM_BYTES = hashlib.sha256().digest_size

log = logging.getLogger("gyroscan")


class Cache(Protocol):
    async def get(self, key: str) -> bytes | None: ...
    async def put(self, key: str, value: bytes) -> None: ...
    async def first(self, key: str, value: bytes, seconds: int) -> bytes:
        """Stores the value unless a replica has already set this key. Returns the first value."""

    async def watch(self) -> None: ...


class LocalCache:
    def __init__(self, settings: Settings) -> None:
        self._entries: TTLCache[str, bytes] = TTLCache(
            settings.cache_mib * MIB, settings.cache_seconds, getsizeof=len
        )

    async def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    async def put(self, key: str, value: bytes) -> None:
        if len(value) <= self._entries.maxsize:
            self._entries[key] = value

    async def first(self, key: str, value: bytes, seconds: int) -> bytes:
        return value

    async def watch(self) -> None:
        metrics.CACHE_UP.set(1)


def _checksum(key: str, value: bytes) -> bytes:
    """Includes the key, so that another frame's entry under this key is not a hit."""
    return hashlib.sha256(key.encode() + value).digest()


class RedisCache:
    """After a connection failure, requests skip Redis until `watch` finds that it works again."""

    def __init__(self, settings: Settings) -> None:
        self._timeout, self._expiry = settings.redis_timeout_ms / 1000, settings.cache_seconds
        options: dict[str, Any] = {
            **parse_url(str(settings.redis_url)),
            "max_connections": CONNECTIONS,
            "retry": Retry(NoBackoff(), 1),  # Replaces a connection that a restart has closed.
            # `_try` has one timeout for a whole call, with its retry.
            "socket_timeout": None,
            "decode_responses": False,
        }
        pool = BlockingConnectionPool(**options)
        pool.make_connection()  # Does not connect, but fails on an unknown option.
        self._redis = Redis(connection_pool=pool)
        self._up = True

    async def get(self, key: str) -> bytes | None:
        entry: bytes | None = await self._try(lambda: self._redis.get(key))
        if entry is None:
            return None
        if entry[:CHECKSUM_BYTES] != _checksum(key, entry[CHECKSUM_BYTES:]):
            metrics.CACHE_FAULTS.labels("corrupt").inc()
            return None
        return entry[CHECKSUM_BYTES:]

    async def put(self, key: str, value: bytes) -> None:
        await self._try(
            lambda: self._redis.set(key, _checksum(key, value) + value, ex=self._expiry)
        )

    async def first(self, key: str, value: bytes, seconds: int) -> bytes:
        def store(value: bytes, only_new: bool) -> Awaitable[Any]:
            return self._redis.set(key, _checksum(key, value) + value, ex=seconds, nx=only_new)

        if not await self._try(lambda: store(value, only_new=True)):
            value = await self.get(key) or value
            await self._try(lambda: store(value, only_new=False))  # Restarts the expiry time.
        return value

    async def _try(self, call: Callable[[], Awaitable[Any]]) -> Any:
        if not self._up:
            return None
        try:
            async with asyncio.timeout(self._timeout):
                return await call()
        except ResponseError:  # Full, read-only, or a key of another type: Redis itself is fine.
            metrics.CACHE_FAULTS.labels("refused").inc()
        except Exception:  # An option in the URL can cause errors of any kind.
            metrics.CACHE_FAULTS.labels("unreachable").inc()
            self._up = False
        return None

    async def watch(self) -> None:
        reported = True
        while True:
            try:
                async with asyncio.timeout(max(self._timeout, 0.5)):
                    # Use GET, not PING: any account that may use the cache may send it.
                    await self._redis.get("gyroscan:probe")
                self._up, cause = True, "back in use"
            except Exception as error:
                self._up, cause = False, f"not in use: {type(error).__name__}"
            metrics.CACHE_UP.set(self._up)
            if self._up != reported:
                log.warning("Redis is %s", cause)
                reported = self._up
            await asyncio.sleep(PROBE_SECONDS)


def cache_for(settings: Settings) -> Cache:
    if not settings.redis_url:
        return LocalCache(settings)
    try:
        return RedisCache(settings)
    except TypeError, ValueError, RedisError:  # Their messages may hold a password.
        names = ", ".join(name for name, _ in settings.redis_url.query_params())
        raise GyroscanError(
            f"GYROSCAN_REDIS_URL: the Redis client does not take these options: {names}. "
            "For TLS, begin the URL with rediss://"
        ) from None

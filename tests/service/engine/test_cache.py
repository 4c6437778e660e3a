"""The caches, with a real Redis."""

import asyncio
import signal

import pytest

from loadtests.load import unseen
from loadtests.rig import RedisServer, metric
from models.errors import GyroscanError
from service.engine.cache import LocalCache, RedisCache, cache_for
from service.launch import free_port, served
from service.settings import Settings
from tests.support import eventually, good, gyroscan, require, stained, verdict


def test_the_local_cache_is_bounded():
    async def run():
        cache = LocalCache(Settings(cache_mib=1))
        for key in "abcd":
            await cache.put(key, bytes(400_000))
        await cache.put("huge", bytes(2_000_000))
        return [bool(await cache.get(key)) for key in [*"abcd", "huge"]]

    assert asyncio.run(run()) == [False, False, True, True, False]


def round_trip(url):
    async def run():
        cache = RedisCache(Settings(redis_url=url, redis_timeout_ms=10_000))
        await cache.put("key", b"value")
        return await cache.get("key")

    return asyncio.run(run())


@pytest.mark.parametrize("tls", [False, True])
def test_a_password_and_tls(tmp_path, tls):
    require("redis-server")
    with RedisServer(tmp_path, password="pa55", tls=tls) as redis:
        assert round_trip(redis.url) == b"value"
        assert round_trip(redis.url.replace("pa55", "wrong")) is None
        if tls:
            assert round_trip(redis.url.partition("?")[0]) is None  # An unknown certificate.


@pytest.mark.parametrize("query", ["ssl=true", "abortConnect=false", "db=first", "protocol=9"])
def test_an_option_that_the_client_does_not_take_is_named(query):
    with pytest.raises(GyroscanError, match=query.partition("=")[0]) as refusal:
        cache_for(Settings(redis_url=f"redis://:pa55@127.0.0.1:1/0?{query}"))
    assert "pa55" not in str(refusal.value)


def test_such_an_option_stops_the_service_from_starting(shared_home):
    env = {"GYROSCAN_REDIS_URL": "redis://127.0.0.1:1?ssl=true"}
    done = gyroscan("serve", "--port", free_port(), home=shared_home, env=env, check=False)
    assert done.returncode == 1 and "rediss://" in done.stderr


def test_a_user_that_may_only_get_and_set_our_keys_is_enough(redis):
    redis.client.execute_command(
        "ACL", "SETUSER", "line", "on", ">pw", "~gyroscan:*", "+get", "+set"
    )
    url = redis.url.replace("//", "//line:pw@") + "?decode_responses=true"

    async def run():
        cache = RedisCache(Settings(redis_url=url, redis_timeout_ms=10_000))
        await asyncio.wait([watch := asyncio.create_task(cache.watch())], timeout=0.5)
        await cache.put("gyroscan:key", b"\xff")
        firsts = [await cache.first("gyroscan:part", value, 60) for value in (b"a", b"b")]
        watch.cancel()
        return await cache.get("gyroscan:key"), firsts

    assert asyncio.run(run()) == (b"\xff", [b"a", b"a"])


@pytest.mark.parametrize("query", ["", "?socket_timeout=5"])
def test_a_call_to_redis_can_be_cancelled_at_any_point(redis, query):
    """Shutdown, deadlines and the cache's own time-out all rest on this."""

    async def survives(cache, turns):
        watch = asyncio.create_task(cache.watch())
        for _ in range(turns):
            await asyncio.sleep(0)
        watch.cancel()
        return bool((await asyncio.wait([watch], timeout=2))[1])

    async def run():
        cache = RedisCache(Settings(redis_url=redis.url + query))
        return [turns for turns in range(40) if await survives(cache, turns)]

    assert asyncio.run(run()) == []


def test_no_fault_of_redis_costs_a_request_or_changes_a_result(shared_home, redis, tmp_path):
    env = {
        "BENTOML_HOME": str(shared_home),
        "GYROSCAN_REDIS_URL": redis.url,
        "GYROSCAN_REDIS_TIMEOUT_MS": "1000",
    }
    with served([], tmp_path / "log", env) as server:

        def send(image):
            reply = server.client.post("/score", content=image).raise_for_status().json()
            return reply.pop("cached"), reply

        def stored(image):
            before = set(redis.client.keys())
            send(image)
            return eventually(lambda: set(redis.client.keys()) - before).pop()

        bad_key, good_key = stored(stained(0)), stored(good(0))
        cached, expected = send(stained(0))
        assert cached and expected["verdict"] == "reject"
        assert 0 < redis.client.ttl(bad_key) <= 3600

        entry = redis.client.get(bad_key)
        for garbage in (b"x", entry[:-1] + b"\xff", entry[:100], redis.client.get(good_key)):
            redis.client.set(bad_key, garbage)
            assert send(stained(0)) == (False, expected)
            eventually(lambda: redis.client.get(bad_key) == entry)
        redis.client.delete(bad_key)
        redis.client.lpush(bad_key, "another type")
        assert send(stained(0)) == (False, expected)

        frames = unseen([stained(0)])
        assert verdict(server, good(1), "first") == "pass"
        for fault, repair, up in [
            (
                lambda: redis.client.config_set("maxmemory", 1),
                lambda: redis.client.config_set("maxmemory", 0),
                1,
            ),
            (
                lambda: redis.process.send_signal(signal.SIGSTOP),
                lambda: redis.process.send_signal(signal.SIGCONT),
                0,
            ),
            (redis.kill, redis.start, 0),
        ]:
            fault()
            assert [send(next(frames)) for _ in range(5)] == [(False, expected)] * 5
            eventually(lambda up=up: metric(server, "gyroscan_cache_up") == up)
            assert server.client.get("/readyz").is_success
            assert verdict(server, good(1), "second") == "uninspectable"
            repair()
            eventually(lambda: metric(server, "gyroscan_cache_up") == 1)
            stored(image := next(frames))
            assert verdict(server, good(1), "third") == "uninspectable"
            assert send(image) == (True, expected)
        for kind in ("corrupt", "refused", "unreachable"):
            assert metric(server, "gyroscan_cache_faults_total", fault=kind) > 0

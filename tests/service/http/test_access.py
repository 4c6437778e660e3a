import asyncio
import socket
from unittest.mock import Mock

import httpx
import pytest
from starlette.responses import Response

from service.http.gate import Gate
from service.launch import served
from service.settings import Settings
from tests.support import good


def status(path, client="127.0.0.1", headers=None, **settings):
    """Of the gate alone, for a client that claims any address."""
    transport = httpx.ASGITransport(
        Gate(Response(), Settings(**settings), Mock()), client=(client, 1)
    )
    request = httpx.Request("POST", f"http://localhost:3000{path}", headers=headers)
    return asyncio.run(transport.handle_async_request(request)).status_code


@pytest.mark.parametrize("path", ["/score", "/mask", "/embed", "/models", "/unknown"])
def test_without_a_key_only_direct_loopback_clients_are_served(path):
    assert [status(path, host) for host in ("127.0.0.1", "::1", "::ffff:127.0.0.1")] == [200] * 3
    assert status(path, "192.0.2.7") == 403
    for header in ("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Via"):
        assert status(path, headers={header: "127.0.0.1"}) == 403
    assert status(path, "192.0.2.7", trusted_network=True) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://localhost:8080"},
        {"Origin": "http://localhost:3000.example.com"},
        {"Host": "example.com:3000", "Origin": "http://example.com:3000"},
        {"Host": "localhost.example.com"},
        {"Host": "127.0.0.1.example.com"},
    ],
    ids=str,
)
def test_without_a_key_a_foreign_web_page_is_refused(headers):
    assert status("/score", headers=headers) == status("/models", headers=headers) == 403
    assert status("/score", headers=headers | {"Authorization": "Bearer k"}, api_key="k") == 200
    assert status("/score", headers=headers, trusted_network=True) == (
        200 if "Host" in headers else 403
    )


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:3000", "[::1]:3000"])
def test_the_console_is_served_under_any_local_name(host):
    assert status("/score", headers={"Host": host, "Origin": f"http://{host}"}) == 200


def test_with_a_key_every_client_needs_it():
    assert status("/score", api_key="k3y") == 401
    assert status("/score", api_key="k3y", trusted_network=True) == 401
    for wrong in ("Bearer k3", "Bearer ", "Basic k3y", "k3y"):
        assert status("/score", headers={"Authorization": wrong}, api_key="k3y") == 401
    assert status("/score", "192.0.2.7", {"Authorization": "bearer k3y"}, api_key="k3y\n") == 200


@pytest.mark.parametrize("path", ["/livez", "/readyz", "/docs", "/openapi.json", "/metrics", "/"])
def test_probes_docs_and_metrics_stay_open(path):
    assert status(path, "192.0.2.7") == status(path, "192.0.2.7", api_key="k3y") == 200
    closed = status(path, api_key="k3y", private_metrics=True)
    assert closed == (401 if path == "/metrics" else 200)


def test_a_real_server_refuses_forwarded_requests(server):
    reply = server.client.post("/score", content=good(0), headers={"X-Forwarded-For": "127.0.0.1"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (403, "forbidden")


def test_a_real_server_keeps_its_key_and_its_limits(shared_home, tmp_path):
    env = {
        "BENTOML_HOME": str(shared_home),
        "GYROSCAN_API_KEY": "s3cret-key",
        "GYROSCAN_MAX_BODY_MIB": "1",
        "GYROSCAN_UPLOAD_SECONDS": "1",
    }
    with served([], tmp_path / "log", env) as server:
        refused = server.client.post("/score", content=good(0), headers={"Authorization": ""})
        assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
        assert server.client.post("/score", content=good(0)).is_success
        assert server.client.post("/score", content=iter([bytes(400_000)] * 3)).status_code == 413
        with socket.create_connection(("127.0.0.1", server.port), 30) as stalled:
            stalled.sendall(
                b"POST /score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer s3cret-key\r\n"
                b"Content-Length: 9\r\n\r\nhalf"
            )
            assert stalled.recv(12) == b"HTTP/1.1 408"
            # The rest of that body is dropped, and is not taken for a part of the next request.
            stalled.sendall(
                b" more" + b"GET /livez HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
            )
            assert stalled.makefile("rb").read().endswith(b'{"status":"ok"}')
    assert "s3cret-key" not in server.log.read_text()

"""Raw frames, and bodies that are read past the HTTP parser, on a real server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import numpy as np
import pytest

from loadtests.rig import metric
from models.images.synthetic import flange
from tests.support import decode, encode, eventually, good, mosaic, stained


def url(route, pixels, pixel_format):
    return f"{route}?width={pixels.shape[1]}&height={len(pixels)}&pixel_format={pixel_format}"


def request(path, body, extra=""):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return json.loads(response.read())


@pytest.mark.parametrize("route", ["/score", "/mask", "/embed"])
def test_a_raw_frame_gets_the_reply_of_its_file(server, route):
    pixels = decode(stained(40))
    raw = server.client.post(url(route, pixels, "BGR8"), content=pixels[..., ::-1].tobytes())
    file = server.client.post(route, content=encode(pixels))
    assert raw.status_code == 200 and raw.content == file.content


def test_the_same_bytes_in_another_format_are_another_frame(server):
    pixels = mosaic(decode(stained(41)), "BayerRG")
    replies = [
        server.client.post(url("/score", pixels, name), content=pixels.tobytes()).json()
        for name in ("BayerRG8", "BayerBG8", "Mono8", "BayerRG8")
    ]
    assert [one["cached"] for one in replies] == [False, False, False, True]
    assert len({one["score"] for one in replies}) == 3
    path = url("/mask", pixels, "BayerRG8") + "&format=overlay"
    assert decode(server.client.post(path, content=pixels.tobytes()).content).shape == (384, 384, 3)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("width=10&height=11&pixel_format=Mono8", "110 bytes, and the body has 100"),
        ("width=10&height=10", "all three"),
        ("pixel_format=Mono8", "all three"),
        ("width=0&height=10&pixel_format=Mono8", "width"),
        ("width=10&height=10&pixel_format=Mono12p", "unpacked"),
    ],
)
def test_a_raw_frame_that_is_wrongly_described_is_a_400(server, query, cause):
    refused = server.client.post(f"/score?{query}", content=bytes(100))
    assert refused.status_code == 400 and cause in refused.json()["error"]["message"]


def test_large_frames_of_one_length_never_mix(server, tiny_inspector):
    """Their buffer is used again, while another request may still need its bytes."""
    frames = [decode((good, stained)[n % 2](50 + n)).repeat(4, 0).repeat(4, 1) for n in range(10)]

    def score(pixels):
        return server.client.post(url("/score", pixels, "RGB8"), content=pixels.tobytes()).json()

    with ThreadPoolExecutor(3) as pool:
        found = [one["score"] for one in pool.map(score, frames)]
    expected = [tiny_inspector.inspect_pixels(pixels).score for pixels in frames]
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.02)


def test_a_connection_goes_on_after_large_bodies_in_pieces_of_any_size(server):
    rng = np.random.default_rng(0)
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        for seed in range(6):
            pixels, refused = flange(2000 + seed), seed % 3 == 2
            path = url("/nowhere" if refused else "/score", pixels, "RGB8")
            data = request(path, pixels.tobytes(), f"X-Part-Id: piece-{seed}\r\n")
            for piece in np.split(np.frombuffer(data, np.uint8), np.sort(rng.choice(len(data), 5))):
                connection.sendall(piece)
            found = reply(connection)
            assert "error" in found if refused else found["part_id"] == f"piece-{seed}"


def test_large_requests_may_follow_each_other_without_waiting(server):
    images = [decode(one) for one in (stained(60), good(60), stained(61))]
    extras = "", "", "Connection: close\r\n"
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        for pixels, extra in zip(images, extras, strict=True):
            connection.sendall(request(url("/score", pixels, "RGB8"), pixels.tobytes(), extra))
        text = connection.makefile("rb").read()
    assert [part.split(b'"')[0] for part in text.split(b'"verdict":"')[1:]] == [
        b"reject",
        b"pass",
        b"reject",
    ]


def test_a_body_that_ends_early_is_not_inspected(server):
    pixels = decode(good(70))
    left, verdicts = (
        metric(server, "gyroscan_requests_total", status="499"),
        metric(server, "gyroscan_verdicts_total"),
    )
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(request(url("/score", pixels, "RGB8"), pixels.tobytes())[:-1])
    eventually(lambda: metric(server, "gyroscan_requests_total", status="499") == left + 1)
    assert metric(server, "gyroscan_verdicts_total") == verdicts

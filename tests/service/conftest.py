import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import require


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require("chromium"), args=["--disable-quic"]
        )


@pytest.fixture
def page(browser):
    """A tablet's screen. A script error, or a request to another host, fails the test."""
    page, faults = browser.new_page(viewport={"width": 768, "height": 1024}, has_touch=True), []
    local = re.compile(r"(blob:)?http://127\.0\.0\.1|data:|file:")
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: local.match(request.url) or faults.append(request.url))
    yield page
    page.close()
    assert not faults

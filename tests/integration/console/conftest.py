import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import skip_outside_ci

# Without the last two, Chromium tries to reach Google as it starts.
_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop on this thread, so it must not outlast the module."""
    path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not path:
        skip_outside_ci("needs chromium-headless-shell or chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@pytest.fixture
def page(browser):
    """A page whose test fails on a script's error or a CSP violation."""
    faults = []

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", note_message)
        yield page
    assert not faults

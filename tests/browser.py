"""A real browser: the system's Chromium, driven by Playwright."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
DESKTOP, PHONE = 1280, 360

# What reaches past the window, and what has to be scrolled sideways. An input and a label that ends in dots may.
_OVERFLOWING = """() => [...document.querySelectorAll("html, body *:not(svg *, input, textarea, .picture *)")]
  .filter((one) => one.checkVisibility() && (one.getBoundingClientRect().right > innerWidth + 1
    || (one.scrollWidth > one.clientWidth + 1 && getComputedStyle(one).overflowX !== "visible")))
  .map((one) => one.outerHTML.slice(0, 200))"""

# In pixels on the screen, whatever a picture is scaled by.
_SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body *")]
  .filter((one) => one.checkVisibility() && [...one.childNodes].some((own) => own.nodeType === 3 && own.data.trim()))
  .map((one) => parseFloat(getComputedStyle(one).fontSize) * (one.getScreenCTM?.()?.a ?? 1)))"""

_MISPLACED = """() => [...document.querySelectorAll(".chart")].flatMap((chart) => {
  const box = (node) => node.getBoundingClientRect(), frame = box(chart);
  const shown = (query) => [...chart.querySelectorAll(query)].filter((one) => box(one).width), labels = shown("text");
  const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const outside = (a) => a.left < frame.left || a.right > frame.right || a.bottom > frame.bottom + 2;
  return [
    ...labels.filter((one, at) => labels.slice(0, at).some((other) => touch(box(one), box(other)))),
    ...shown("text, circle").filter((one) => outside(box(one))),
  ].map((one) => one.textContent);
})"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as driver:
        started = driver.chromium.launch(executable_path=program, args=FLAGS)
        yield started
        started.close()


@pytest.fixture
def page(browser):
    """`page.requested` lists what it fetched. A script's error or a dialog fails the test."""
    opened, faults = browser.new_page(viewport={"width": DESKTOP, "height": 900}), []
    opened.requested = []
    opened.on("request", lambda request: opened.requested.append(request.url))
    opened.on("pageerror", faults.append)
    opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield opened
    opened.close()
    assert not faults


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def screen(page, request):
    """The page, at each of the two widths."""
    page.set_viewport_size({"width": request.param, "height": 900})
    return page


def check_layout(page, name=None):
    """At both widths nothing overflows, and no text is tiny. With $GRAPHMILL_SCREENSHOTS, that folder gets pictures."""
    before = page.viewport_size
    for width in DESKTOP, PHONE:
        page.set_viewport_size({"width": width, "height": 900})
        if name and (folder := os.environ.get("GRAPHMILL_SCREENSHOTS")):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
        assert not (found := page.evaluate(_OVERFLOWING)), (width, found)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(_SMALLEST_TEXT) >= 13, width
    page.set_viewport_size(before)


def check_charts(page, name=None):
    """Also that no label touches another, and that no label or dot lies outside its chart."""
    for width in PHONE, DESKTOP:
        page.set_viewport_size({"width": width, "height": 900})
        assert not (found := page.evaluate(_MISPLACED)), (width, found)
    page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
    check_layout(page)
    page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = false))")
    if name and "GRAPHMILL_SCREENSHOTS" in os.environ:
        check_layout(page, name)

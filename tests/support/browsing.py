"""The pages in Chromium, which can reach only loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000


@contextmanager
def chromium(need):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(program, "needs Chromium on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        closed = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[closed])


@contextmanager
def watched_tab(browser):
    """Fails the test on a script error, an alert, or a request to any but the page's own server.

    A question is answered with yes.
    """
    faults, asked = [], []

    def answer(dialog):
        if dialog.type != "confirm":
            faults.append(dialog.message)
        dialog.accept()

    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("dialog", answer)
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        tab.on("request", lambda request: asked.append(request.url))
        yield tab
        assert faults == []
        assert [url for url in asked if not url.startswith((tab.url.partition("#")[0], "blob:"))] == []


def figure(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def update(page):
    """Brings the next live update forward, as coming back to the tab does."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

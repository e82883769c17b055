import pytest

from browsing import chromium, watched_tab


@pytest.fixture(scope="module")  # Playwright's event loop must not outlast the file
def browser(need):
    with chromium(need) as running:
        yield running


@pytest.fixture
def page(browser):
    with watched_tab(browser) as tab:
        yield tab

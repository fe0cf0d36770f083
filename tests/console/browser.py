"""The system's Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.programs import program

# Without these, Chromium calls its maker's servers at every start.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def sign_in(page, token):
    page.get_by_label("Your token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")

"""Chromium, which can reach nothing but loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.needs import require

FLAGS = ["--disable-background-networking", "--disable-component-update"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def browser_page(width=1280):
    """The page's `errors` are those that its scripts have thrown."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require(shutil.which("chromium"), "Chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error))
        yield page

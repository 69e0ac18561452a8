"""Browser test helpers: the system's Chromium and the npm tools from package.json."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

NODE_MODULES = Path(__file__).parent.parent / "node_modules"


@contextmanager
def open_chromium_page():
    """Yield a page whose `errors` list collects script errors and CSP violations."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        # Playwright disables Chromium's sandbox by default. Only root needs it disabled.
        # Without these arguments, Chromium contacts update servers.
        loopback_only_arguments = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.*",
        ]
        browser = playwright.chromium.launch(
            executable_path=executable, args=loopback_only_arguments, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(ignore_https_errors=True)  # test servers use self-signed certificates
        page.set_default_timeout(90_000)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error.message))
        page.on("console", lambda line: "Content Security" in line.text and page.errors.append(line.text))
        yield page
        browser.close()


def assert_accessible(page, frame=None):
    """Assert that the page has no horizontal overflow, serious axe violation or script error.

    The viewport is 400 px wide and every `details` element is open.
    """
    axe_path = _require_node_module("axe-core/axe.min.js")
    frame = frame or page
    page.set_viewport_size({"width": 400, "height": 800})
    frame.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth")
    frame.evaluate(axe_path.read_text())
    violations = frame.evaluate(
        "axe.run({iframes: false, preload: false, resultTypes: ['violations']}).then(r => r.violations)"
    )
    serious_violations = [
        violation for violation in violations if violation["impact"] in ("serious", "critical")
    ]
    assert not [(violation["id"], violation["nodes"][0]["html"]) for violation in serious_violations]
    assert not page.errors


@contextmanager
def run_authorization_server(claims, grant):
    """Run a third-party mock OAuth server and yield its URL."""
    _require_node_module("oauth2-mock-server")
    script = Path(__file__).with_name("authorization_server.mjs")
    command = ["node", script, json.dumps({"claims": claims, "grant": grant})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def _require_node_module(name):
    """Return the path of `name` under node_modules, or skip the test if it is not installed."""
    if not (NODE_MODULES / name).exists():
        pytest.skip("the npm tools are not installed; `make test` installs them where there is npm")
    return NODE_MODULES / name

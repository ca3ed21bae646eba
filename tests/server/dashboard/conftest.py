import shutil
import socket
import threading
from contextlib import ExitStack

import pytest
from support.needs import lacking

# The page refreshes every two seconds, and tests would spend most of their time waiting for that.
_POLL_SOONER = """{
    const setTimer = setTimeout;
    window.setTimeout = (action, ms, ...rest) => setTimer(action, action.name === "poll" ? ms / 5 : ms, ...rest);
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        lacking("Chromium is not installed: see .ci/packages.sh")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


def _is_harmless(line):
    """Chromium logs every refusal, such as the 401 that asks for a key."""
    return line.type not in ("error", "warning") or line.text.startswith("Failed to load resource")


@pytest.fixture
def page(browser, serve):
    """A page that must raise no error, break no content policy, and ask only loopback for anything.

    It takes `serve` so as to be closed before its server is.
    """
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    page, problems = browser.new_page(viewport={"width": 1300, "height": 1000}), []
    page.set_default_timeout(120_000)
    page.add_init_script(_POLL_SOONER)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: _is_harmless(line) or problems.append(line.text))
    page.on("request", lambda request: "http://127.0.0.1:" in request.url or problems.append(request.url))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def serve():
    """Serves an app from a thread, and returns its address."""
    import uvicorn

    def start(app):
        listener, server = socket.create_server(("127.0.0.1", 0)), uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        query = f"?token={app.state.token}" if hasattr(app.state, "token") else ""
        return f"http://127.0.0.1:{listener.getsockname()[1]}/{query}"

    with ExitStack() as stack:
        yield start

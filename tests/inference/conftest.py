import shutil

import pytest

from detectors.cli import commands
from tests.helpers import run_cli
from tests.video_helpers import make_square_detector, read_detection_records


@pytest.fixture(scope="session")
def square_detector():
    return make_square_detector()


@pytest.fixture
def run_predict_cli(square_detector, tmp_path, monkeypatch):
    """Return a function that runs `detectors predict` in `tmp_path` and returns its records."""

    def run_predict(source, detector=square_detector, output="out", **overrides):
        monkeypatch.setattr(commands, "build_detector", lambda _: detector)
        run_cli("predict", source=source, output=output or "null", **overrides)
        return output and read_detection_records(tmp_path / output)

    monkeypatch.chdir(tmp_path)
    return run_predict


@pytest.fixture
def browser_page():
    """Return a page of headless Chromium, which fails the test on any script error."""
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Only loopback resolves, so the browser cannot reach its vendor's services.
        arguments = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=executable, args=arguments).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors

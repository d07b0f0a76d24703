from tests.inference.conftest import browser_page, square_detector  # noqa: F401

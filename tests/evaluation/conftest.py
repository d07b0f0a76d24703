"""Some evaluation tests run the predict command, with the fixtures of `tests/inference`."""

from tests.inference.conftest import browser_page, run_predict_cli, square_detector  # noqa: F401

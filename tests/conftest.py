import gc
import multiprocessing
import os
import pickle
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path

import cv2
import hydra
import pytest
import torch
from hypothesis import HealthCheck, settings
from matplotlib.figure import Figure
from PIL import Image
from threadpoolctl import threadpool_limits

from detectors.datasets.demo import write_shapes_dataset
from detectors.kernels import fallback
from detectors.system import get_cpu_count
from tests.small_networks import patch_tiny_yolov5

MISSING_TEST_DATA_REASON = "DETECTORS_TEST_DATA is not set"
TEST_DATA_COVERAGE = {  # by directory or file under tests/
    "cli": "the commands on real images, with the official YOLOv5 weights",
    "datasets": "reading real datasets in every annotation format",
    "evaluation": "metrics on real datasets, against pycocotools",
    "export": "exports of the official weights",
    "inference": "predictions with the official weights",
    "models": "the networks against the original implementations",
    "tasks": "matches, losses and gradients against the original implementations",
    "test_documentation.py": "the manual's commands and snippets",
    "weights": "importing official and Darknet files, against reference outputs",
}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # also for the manual's example
# Hub mirrors may set a timeout of years, which overflows the client's connection timeout.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # so that the kernels run on a CPU
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    thread_count = max(get_cpu_count() // int(worker_count), 1)
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
    threadpool_limits(thread_count, "blas")
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # for later imports and subprocesses

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would traverse all objects of the imported libraries


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Apply the marker `tiny_yolov5`, also to the fixtures of any scope that `item` sets up."""
    marker = item.get_closest_marker("tiny_yolov5")
    is_tiny = marker and marker.kwargs.get("enabled", True)
    with patch_tiny_yolov5() if is_tiny else nullcontext():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    files = [
        x.nodeid.partition("::")[0] for x in skipped if MISSING_TEST_DATA_REASON in str(x.longrepr)
    ]
    if not files:
        return
    terminalreporter.section(
        f"{len(files)} tests were skipped because external test data is missing"
    )
    counts_by_package = Counter(Path(file).parts[1] for file in files)
    for package, count in counts_by_package.most_common():
        terminalreporter.line(f"{count:4}  {TEST_DATA_COVERAGE.get(package, package)}")
    terminalreporter.line("To run them, set DETECTORS_TEST_DATA; see docs/architecture.md#tests.")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def fallback_log():
    """Return a handler that collects the warnings of fast paths that disable themselves."""
    fallback.logger.addHandler(handler := BufferingHandler(capacity=10_000))
    yield handler
    fallback.logger.removeHandler(handler)


@pytest.fixture(autouse=True)
def fail_on_disabled_fast_path(request, fallback_log):
    """Fail a test in which a fast path falls back, unless it is marked `expects_fallback`."""
    yield
    messages = [record.getMessage() for record in fallback_log.buffer]
    fallback_log.flush()
    assert not messages or request.node.get_closest_marker("expects_fallback"), messages


@pytest.fixture(autouse=True)
def skip_curve_rendering(monkeypatch):
    """Build the figure of `curves.png`, but write a blank image, which saves 0.5 s per run.

    A run in a fixture of a wider scope renders it.
    """
    save_figure = Figure.savefig

    def save_unless_curves(figure, path, **options):
        if str(path).endswith("curves.png"):
            return Image.new("RGB", (8, 8)).save(path)
        return save_figure(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", save_unless_curves)


@pytest.fixture(scope="session")
def process_context(isolated_cache_directory):
    """Return a multiprocessing context whose processes start with the package imported.

    They are forked from a server that has run no test, and keep that server's environment.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["detectors.engine.train", "torch._dynamo", "numba", "timm"])
    import_module("multiprocessing.forkserver").ensure_running()
    return context


@pytest.fixture
def preloaded_ranks(process_context, monkeypatch):
    """Start the processes of `trainer.devices=N` from `process_context`."""
    start_method = process_context.get_start_method()
    start_processes = partial(torch.multiprocessing.start_processes, start_method=start_method)
    monkeypatch.setattr(torch.multiprocessing, "spawn", start_processes)


@pytest.fixture(autouse=True, scope="session")
def cache_composed_configs():
    """Compose each config that the Python API asks for once, and return copies of it."""
    compose = hydra.compose

    @cache
    def compose_pickle(name, overrides, *arguments):
        return pickle.dumps(compose(name, list(overrides), *arguments))

    def compose_copy(name, overrides, *arguments):
        return pickle.loads(compose_pickle(name, tuple(overrides), *arguments))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hydra, "compose", compose_copy)
        yield


@pytest.fixture(autouse=True, scope="session")
def isolated_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTORS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def test_data_directory():
    """Return the external directory of real datasets, official weights and reference outputs."""
    if not (directory := os.environ.get("DETECTORS_TEST_DATA")):
        pytest.skip(MISSING_TEST_DATA_REASON)
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """Return the directory of a small synthetic dataset in COCO format."""
    directory = tmp_path_factory.mktemp("data") / "shapes"
    write_shapes_dataset(directory, {"train": 17, "val": 5, "test": 3}, image_size=96)
    return directory

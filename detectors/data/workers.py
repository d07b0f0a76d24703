"""Select the number of loader worker processes."""

import ast
import inspect
import logging
import multiprocessing
import sys
from functools import cache
from pathlib import Path

import torch

from detectors.errors import validate_int
from detectors.system import get_cpu_count

logger = logging.getLogger(__name__)
MAX_AUTO_WORKERS = 12


def select_worker_count(workers: int | str, device: torch.device, process_count: int = 1) -> int:
    """Return the worker count per process; for "auto", the CPUs that the network leaves free.

    It is 0 if workers would rerun a main script that lacks a `__main__` guard.
    """
    if workers == "auto":
        cpu_count = get_cpu_count() // process_count
        workers = min(cpu_count // 8 if device.type == "cpu" else cpu_count - 1, MAX_AUTO_WORKERS)
    validate_int("workers", workers, minimum=0)
    if workers and _get_start_method() != "fork" and (script := find_unguarded_script()):
        _warn_unguarded_script(script)
        return 0
    return int(workers)


def _get_start_method() -> str:
    explicit_method = multiprocessing.get_start_method(allow_none=True)
    return explicit_method or multiprocessing.get_all_start_methods()[0]


def find_unguarded_script() -> str | None:
    """Return the main script's path if importing it in a spawned process would repeat this call."""
    main = sys.modules["__main__"]
    script, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if script is None or (spec and spec.name.rpartition(".")[2] == "__main__"):
        return None  # a notebook, or a package's entry point: neither is imported again
    if not Path(script).is_file():
        return script  # read from stdin, so the import itself would fail
    lines = [
        call.lineno
        for call in inspect.stack(0)
        if call.frame.f_globals is vars(main) and call.function == "<module>"
    ]
    guards = [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in ast.walk(ast.parse(Path(script).read_bytes()))
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    ]
    return script if lines and not any(lines[-1] in guard for guard in guards) else None


@cache
def _warn_unguarded_script(script: str) -> None:
    logger.warning(
        "Images are loaded without worker processes, which can be slower. To use them, put the "
        'code of %s under `if __name__ == "__main__":`.',
        Path(script).name,
    )

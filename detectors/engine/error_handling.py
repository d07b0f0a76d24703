"""Route a job's log to the console, and distinguish errors that the user can fix from bugs."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hydra.errors import HydraException

from detectors.config.compose import register_resolvers
from detectors.errors import DetectorsError
from detectors.sanitizing import sanitize_message
from detectors.visualization.console import console

# The last alternative matches a loader worker that the OS killed, or denied shared memory.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate memory|not enough memory|unable to allocate|"
    r"DataLoader worker .* (is killed by signal: (Killed|Bus)|exited unexpectedly)",
    re.IGNORECASE,
)
# Without these, the libraries check for updates or send telemetry.
OFFLINE_ENVIRONMENT = {
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
}


class ConsoleLogHandler(logging.Handler):
    """Print log records through the shared console, so that they appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if is_warning and console.quiet:  # rank 0 may never see the cause of this warning
            print(sanitize_message(record.getMessage()), file=sys.stderr)
        console.print(record.getMessage(), style="yellow" if is_warning else None)


def is_main_process() -> bool:
    """Return whether this process has rank 0, according to the launcher's environment."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))


@contextmanager
def configure_job_process() -> Iterator[None]:
    """Send the package's log to the console, on rank 0 only, and restore the process on exit."""
    register_resolvers()  # a launcher may have started the job in a new process
    logger = logging.getLogger("detectors")
    with ExitStack() as stack:

        def set_attribute(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if isinstance(sys.stdout, io.TextIOWrapper):  # an unencodable name must not end a run
            stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
            sys.stdout.reconfigure(errors="backslashreplace")
        for name in OFFLINE_ENVIRONMENT.keys() - os.environ.keys():
            stack.callback(os.environ.pop, name, None)
            os.environ[name] = OFFLINE_ENVIRONMENT[name]
        other_handlers = [
            handler for handler in logger.handlers if not isinstance(handler, ConsoleLogHandler)
        ]
        set_attribute(console, "quiet", not is_main_process())
        set_attribute(logger, "handlers", [*other_handlers, ConsoleLogHandler()])
        set_attribute(logger, "propagate", False)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logger.level or logging.INFO)
        yield


def find_user_error(error: BaseException) -> BaseException | None:
    """Return the error to print without a traceback in place of `error`, or None for a bug."""
    cause: BaseException | None = error
    while cause:  # Hydra wraps the errors of constructors
        if isinstance(cause, DetectorsError):
            return cause
        if isinstance(cause, MemoryError) or (
            isinstance(cause, RuntimeError) and OUT_OF_MEMORY_PATTERN.search(str(cause))
        ):
            return DetectorsError(
                "out of memory; lower batch_size or image_size, and in training cache_gb or "
                "workers. Existing checkpoints are kept."
            )
        cause = cause.__cause__
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DetectorsError(
            "the disk is full; free some space, then repeat the command or resume the run. "
            "Existing checkpoints are kept."
        )
    # Hydra's MissingConfigException is an OSError too, but `format_hydra_error` explains it better.
    return error if isinstance(error, OSError) and not isinstance(error, HydraException) else None

"""Run a command under Hydra, and report user errors without a traceback."""

import atexit
import gc
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from detectors.cli.arguments import is_sweep, to_hydra_arguments
from detectors.config.compose import (
    CONFIG_DIRECTORY,
    compose_config,
    initialize_hydra,
    register_resolvers,
)
from detectors.config.imports import import_user_modules
from detectors.config.validation import format_hydra_error, reject_unknown_keys
from detectors.engine.error_handling import configure_job_process, find_user_error, is_main_process
from detectors.files import resolve_output_directory

# Flags, which only `hydra.main` parses, and the overrides that can select a sweep.
HYDRA_MAIN_PATTERN = re.compile(r"-|\+*(hydra\.mode|experiment)=")


def launch_command(command: str, arguments: Sequence[str]) -> None:
    """Compose the config of `command` from `arguments`, and run its handler once per job."""
    sweep = is_sweep(arguments)
    # Hydra rejects an unknown key itself, unless it has a + or comes from the user's config file.
    may_add_keys = any(
        argument.startswith(("+", "-cd", "-cp", "-cn", "--config-")) for argument in arguments
    )
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")

    def run_job(config: DictConfig) -> Any:
        _restore_visible_gpus(visible_gpus)
        try:
            with configure_job_process():
                if may_add_keys:
                    reject_unknown_keys(config, compose_config(command), command)
                import_user_modules(config.imports)
                commands = import_module("detectors.cli.commands")
                return getattr(commands, f"run_{command}")(config)
        except Exception as error:
            if sweep:  # Hydra reports which job failed
                raise
            _exit_with_error(error, command)  # bypasses Hydra, which would echo the arguments

    atexit.register(gc.freeze)  # collecting the objects of torch's modules at exit takes 0.5 s
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, instead of printing a traceback
    register_resolvers()
    if sweep and not any(argument.startswith("output=") for argument in arguments):
        arguments = [*arguments, f"output={resolve_output_directory(None, 'sweep')}"]
    if sweep and not is_main_process():
        arguments = [*arguments, f"hydra.sweep.dir='{tempfile.mkdtemp()}'"]
    original_argv = sys.argv
    try:
        hydra_arguments = to_hydra_arguments(command, arguments)
        sys.argv = [original_argv[0], *hydra_arguments]
        if any(map(HYDRA_MAIN_PATTERN.match, arguments)):
            hydra.main(str(CONFIG_DIRECTORY), command, version_base="1.3")(run_job)()
        else:  # `hydra.main` would compose the config a second time, only to read `hydra.mode`
            with initialize_hydra() as hydra_instance:
                hydra_instance.run(command, run_job, hydra_arguments)
    except Exception as error:
        _exit_with_error(error, command)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        sys.argv = original_argv


def _restore_visible_gpus(visible_gpus: str | None) -> None:
    """Give a job of `launcher=local` the CUDA_VISIBLE_DEVICES of the process that launched it.

    Submitit empties that variable unless `hydra.launcher.gpus_per_node` is set.
    """
    if os.environ.get("SUBMITIT_EXECUTOR") != "local" or os.environ.get("CUDA_VISIBLE_DEVICES"):
        return
    if visible_gpus is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus


def _exit_with_error(error: Exception, command: str) -> NoReturn:
    """Exit with a short message for a user error or a config error; re-raise any other `error`."""
    if user_error := find_user_error(error):
        sys.exit(f"Error: {user_error}")
    if isinstance(error, HydraException | OmegaConfBaseException):
        sys.exit(f"Error: {format_hydra_error(error, command)}")
    raise error

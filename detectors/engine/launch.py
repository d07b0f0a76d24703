"""Resolve the devices of a run, and start one process per device unless torchrun or Slurm has."""

import os
import re
import socket
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

import torch
import torch.multiprocessing
from omegaconf import DictConfig
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from detectors.config.compose import override_config, to_container
from detectors.config.imports import import_user_modules
from detectors.data.workers import find_unguarded_script
from detectors.engine.error_handling import configure_job_process, find_user_error
from detectors.errors import ConfigError, DetectorsError, TrainingError
from detectors.hardware import choose_device, choose_precision
from detectors.system import get_cpu_count

Job = Callable[[DictConfig], None]
AUTO_HARDWARE_KEYS = "accelerator", "precision"  # of `trainer`


def resolve_hardware(config: DictConfig) -> DictConfig:
    """Resolve the accelerator, precision, devices and node count under `config.trainer`.

    `trainer.devices` becomes a count or a list of GPU indices. `automatic` lists the keys that
    were "auto", which a resumed run resolves again.
    """
    trainer, device_name = config.trainer, str(config.trainer.accelerator)
    if re.fullmatch(r"[\d\[\], ]+", device_name):
        raise ConfigError(
            f"device must be a device name; got {device_name}. Use device=cuda:0 for one GPU, and "
            "trainer.devices=[0,1] for several"
        )
    device = choose_device("cuda" if device_name == "gpu" else device_name)
    devices = _parse_devices(to_container(trainer.devices), device)
    if ":" in device_name and device.type == "cuda":
        if devices not in (1, [device.index]):
            raise ConfigError(
                f"device={device_name} selects one GPU, which conflicts with "
                f"trainer.devices={devices}; set only one of them"
            )
        devices = [device.index]
    resolved = {
        "automatic": [f"trainer.{key}" for key in AUTO_HARDWARE_KEYS if trainer[key] == "auto"],
        "trainer.accelerator": device.type,
        "trainer.precision": choose_precision(device, trainer.precision),
        "trainer.devices": devices,
    }
    if TorchElasticEnvironment.detect():
        resolved["trainer.num_nodes"] = int(os.environ["GROUP_WORLD_SIZE"])
        if isinstance(devices, int):
            resolved["trainer.devices"] = int(os.environ["LOCAL_WORLD_SIZE"])
    config = override_config(config, resolved)
    if trainer.sync_batchnorm and device.type != "cuda" and get_world_size(config) > 1:
        raise ConfigError(f"trainer.sync_batchnorm works only on CUDA GPUs; got device={device}")
    return config


def _parse_devices(devices: object, device: torch.device) -> int | list[int]:
    """Convert any form of Lightning's `devices` argument to a count or a list of indices."""
    if devices in ("auto", -1, "-1"):
        devices = torch.cuda.device_count() if device.type == "cuda" else 1
    elif isinstance(devices, str) and re.fullmatch(r"\d+(,\d*)*", devices):
        devices = list(map(int, re.findall(r"\d+", devices))) if "," in devices else int(devices)
    if not isinstance(devices, int | list) or not devices:
        raise ConfigError(
            f"trainer.devices must be a count or a list of GPU indices; got {devices!r}"
        )
    return devices


def list_local_devices(config: DictConfig) -> list[torch.device]:
    """Return the device of each process on this node, for a `config` with resolved hardware."""
    accelerator, devices = config.trainer.accelerator, config.trainer.devices
    indices = range(max(devices, 1)) if isinstance(devices, int) else devices
    return [
        torch.device(f"cuda:{index}" if accelerator == "cuda" else accelerator) for index in indices
    ]


def get_world_size(config: DictConfig) -> int:
    """Return the number of processes on all nodes."""
    return len(list_local_devices(config)) * config.trainer.num_nodes


def launch_job(job: Job, config: DictConfig) -> None:
    """Call `job(config)` in this process, or in one spawned process per local device.

    Lightning's launcher is not used, because it reruns the command line, and so an entire sweep.
    """
    is_slurm_task = SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1
    process_count = len(list_local_devices(config))
    if process_count < 2 or is_slurm_task or "LOCAL_RANK" in os.environ:
        _run_job(job, config)
        return
    if script := find_unguarded_script():
        raise ConfigError(
            f"each device's process imports {script}; put the script's top-level code under "
            '`if __name__ == "__main__":`'
        )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    error_queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    arguments = job, config, process_count, port, error_queue
    try:
        torch.multiprocessing.spawn(_run_worker_process, arguments, process_count)
    except torch.multiprocessing.ProcessRaisedException:
        if error_queue.empty():  # else it is a lost connection to the rank with the root cause
            raise
    except torch.multiprocessing.ProcessExitedException as error:
        if error_queue.empty():
            raise TrainingError(
                f"{error}; if it ran out of memory, lower batch_size or cache_gb, then resume"
            ) from error
    if not error_queue.empty():
        raise DetectorsError(error_queue.get())


def _run_job(job: Job, config: DictConfig) -> None:
    with configure_job_process():
        import_user_modules(config.imports)
        job(config)


def _run_worker_process(
    local_rank: int,
    job: Job,
    config: DictConfig,
    process_count: int,
    port: int,
    error_queue: "SimpleQueue[str]",
) -> None:
    """Run `job` as `local_rank`, and put the message of a user error into `error_queue`."""
    os.environ["LOCAL_RANK"] = str(local_rank)
    if config.trainer.num_nodes == 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.pop("SLURM_NTASKS", None)  # or Lightning would take its rank from Slurm
    torch.set_num_threads(max(get_cpu_count() // process_count, 1))
    try:
        _run_job(job, config)
    except Exception as error:
        user_error = find_user_error(error)
        if not user_error:
            raise
        error_queue.put(str(user_error))
        raise SystemExit(1) from None  # `spawn` then terminates the other processes
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()

"""Share the files of `predict` and `evaluate` among the processes of `torchrun` or `srun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from detectors.errors import DetectorsError

Value = TypeVar("Value")
GATHER_TIMEOUT = timedelta(days=30)  # a rank may wait for a long shard; a failure ends the wait


class Shard(NamedTuple):
    """The position of a process among those of one job."""

    rank: int = 0
    rank_count: int = 1


_joined_shard = ContextVar[Shard | None]("joined_shard", default=None)


def get_shard() -> Shard:
    """Return this process's shard. Outside `join_ranks`, it is the only one."""
    return _joined_shard.get() or Shard()


def read_launcher_shard() -> Shard:
    """Return the shard that the environment of `torchrun` or Slurm describes."""
    environment = os.environ
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return Shard(int(environment["RANK"]), int(environment["WORLD_SIZE"]))
    # A batch script is one process outside `srun`, whatever number of tasks it reserved.
    is_batch_script = environment.get("ENVIRONMENT") == "BATCH"
    reserved_count = 1 if is_batch_script else environment.get("SLURM_NTASKS", 1)
    if "SLURM_PROCID" in environment:
        task_count = environment.get("SLURM_STEP_NUM_TASKS", reserved_count)
        return Shard(int(environment["SLURM_PROCID"]), int(task_count))
    return Shard()


@contextmanager
def join_ranks() -> Iterator[None]:
    """Connect to the launcher's other processes, if any, and wait for them at the end."""
    shard = read_launcher_shard()
    if shard.rank_count == 1:
        yield
        return
    from torch import distributed

    rendezvous_url = "env://"
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():  # Slurm sets neither
        step = (os.environ.get(f"SLURM_{x}", "0") for x in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
        rendezvous_url = f"file://{Path.cwd()}/.detectors-rendezvous-{'-'.join(step)}"
    distributed.init_process_group(
        "gloo", rendezvous_url, GATHER_TIMEOUT, world_size=shard.rank_count, rank=shard.rank
    )
    token = _joined_shard.set(shard)
    try:
        yield
        with suppress(DetectorsError):  # a rank may close its connections as soon as it is done
            wait_for_ranks()
    finally:
        _joined_shard.reset(token)
        distributed.destroy_process_group()


def gather_from_ranks(value: Value) -> list[Value]:
    """Return the `value` of each rank, in rank order, once all have called this function."""
    values: list[Any] = [value] * get_shard().rank_count
    if len(values) > 1:
        from torch import distributed

        try:
            distributed.all_gather_object(values, value)
        except RuntimeError as error:
            raise DetectorsError(f"another rank failed; see its output ({error})") from error
    return values


def wait_for_ranks() -> None:
    """Return once all ranks have called this function."""
    gather_from_ranks(None)


def select_rank_device(device: str) -> str:
    """Return `device` with the index of this rank's GPU, unless it names an index or no GPU."""
    if get_shard().rank_count == 1 or device not in ("auto", "cuda", "tensorrt"):
        return device
    import torch

    if not (gpu_count := torch.cuda.device_count()):
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    return f"{'cuda' if device == 'auto' else device}:{local_rank % gpu_count}"

"""The output directory of a run: which runs may write to it, and its initial files."""

import shutil
from pathlib import Path
from typing import Any

from detectors.callbacks.checkpoint import (
    BEST_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    AtomicCheckpointIO,
)
from detectors.config.plan import CONFIG_FILE, Plan
from detectors.datasets import Dataset
from detectors.datasets.holdout import save_split
from detectors.engine.error_handling import is_main_process
from detectors.errors import ConfigError
from detectors.output import (
    OutputDirectory,
    find_files_by_signature,
    find_legacy_files,
    get_fallback_name,
)
from detectors.weights.safe_pickle import read_torch_file

COMMAND = "train"
TRAINING_STATE_KEYS = "optimizer_states", "lr_schedulers", "callbacks"
REQUIRED_FILES = (
    CONFIG_FILE,
    LAST_CHECKPOINT_FILE,
    BEST_CHECKPOINT_FILE,
    "split.json",
    "metrics.json",
)
REPORT_FILES = "metrics.csv", "curves.png", "train_batch.jpg", "val_predictions.jpg"
# Releases up to 0.3.0 did not list the files of a run, and a copy may lack the manifest.
RUN_SIGNATURES = {
    CONFIG_FILE: (CONFIG_FILE, b"\noverrides:"),
    LAST_CHECKPOINT_FILE: (LAST_CHECKPOINT_FILE, b"optimizer_states"),
    BEST_CHECKPOINT_FILE: (BEST_CHECKPOINT_FILE, b"pytorch-lightning_version"),
    "split.json": ("split.json", b'"train": ['),
    "metrics.json": ("metrics.json", b"train_seconds"),
    "metrics.csv": ("metrics.csv", b"images_per_second"),
    "curves.png": ("metrics.csv", b"images_per_second"),
    "train_batch.jpg": (CONFIG_FILE, b"\noverrides:"),
    "val_predictions.jpg": ("metrics.json", b"train_seconds"),
}


def reject_existing_run(path: Path, resume: str | None = None) -> None:
    """Raise if `path` holds another run's checkpoints, or files that this run must not replace."""
    _check_checkpoints(path, resume)
    if is_main_process():  # other ranks would race with the first one's writes
        open_run_directory(path, resume)


def open_run_directory(path: Path, resume: str | None = None) -> OutputDirectory:
    """Return the output directory of a run, which `resume` may continue from a checkpoint."""
    if not _is_resumed_in_place(path, resume):
        adopted_names = find_legacy_files(path, RUN_SIGNATURES)
        return OutputDirectory(
            path, COMMAND, REQUIRED_FILES + REPORT_FILES, adopted_names=adopted_names
        )
    adopted_names = [CONFIG_FILE]  # the run has read it, so it keeps the user's edits
    if not OutputDirectory(path, COMMAND).list_files([LAST_CHECKPOINT_FILE]):
        adopted_names += find_files_by_signature(path, RUN_SIGNATURES)
    return OutputDirectory(path, COMMAND, REQUIRED_FILES, adopted_names=adopted_names)


def initialize_run_directory(
    output_directory: OutputDirectory, plan: Plan, dataset: Dataset
) -> None:
    """Write the config and the split into the locked `output_directory`."""
    _check_checkpoints(output_directory.path, plan.resume)
    if not _is_resumed_in_place(output_directory.path, plan.resume):
        output_directory.remove_files(
            [*REQUIRED_FILES, *REPORT_FILES, *map(get_fallback_name, REPORT_FILES)]
        )
    # One commit each, so that a kill never leaves a checkpoint without its config.
    with output_directory.stage_files() as staging_directory:
        plan.save(staging_directory)
    with output_directory.stage_files() as staging_directory:
        save_split(dataset, staging_directory)
    if plan.resume:
        _restore_best_checkpoint(Path(plan.resume), output_directory)


def strip_training_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `last.ckpt` without the state that `best.ckpt` does not store."""
    return {key: value for key, value in checkpoint.items() if key not in TRAINING_STATE_KEYS}


def _is_resumed_in_place(path: Path, resume: str | None) -> bool:
    return bool(resume and path.resolve() == Path(resume).parent.resolve())


def _check_checkpoints(path: Path, resume: str | None) -> None:
    """Raise `ConfigError` if `path` contains checkpoints of a run other than `resume`."""
    names = {file.name for file in path.glob("*.ckpt") if not file.name.startswith("hpc_ckpt")}
    if not names or _is_resumed_in_place(path, resume):
        return
    if (
        names == {BEST_CHECKPOINT_FILE}
        and (path / CONFIG_FILE).exists()
        and _read_global_step(path / BEST_CHECKPOINT_FILE) == 0
    ):
        return  # a run that was killed in its first epoch left only its initial weights
    hint = (
        f", or resume it with resume={path / LAST_CHECKPOINT_FILE}"
        if LAST_CHECKPOINT_FILE in names
        else ""
    )
    raise ConfigError(f"output={path} already holds a run; choose another directory{hint}")


def _restore_best_checkpoint(last_path: Path, output_directory: OutputDirectory) -> None:
    """Ensure that `output_directory` has the best checkpoint of the run saved in `last_path`.

    The run may resume in another directory, or have been killed between its two checkpoints.
    """
    best_path = output_directory.path / BEST_CHECKPOINT_FILE
    source_path = last_path.with_name(BEST_CHECKPOINT_FILE)
    if not best_path.exists() and source_path.exists():
        with output_directory.stage_files() as staging_directory:
            shutil.copyfile(source_path, staging_directory / BEST_CHECKPOINT_FILE)
    checkpoint = read_torch_file(last_path)
    step = checkpoint["global_step"]
    is_last_best = checkpoint["callbacks"].get("Checkpoints", {}).get("best_step") == step
    if not best_path.exists() or (is_last_best and _read_global_step(best_path) != step):
        checkpoint_io = AtomicCheckpointIO(output_directory)
        checkpoint_io.save_checkpoint(strip_training_state(checkpoint), best_path)


def _read_global_step(checkpoint: Path) -> int | None:
    content = read_torch_file(checkpoint)
    return content.get("global_step") if isinstance(content, dict) else None

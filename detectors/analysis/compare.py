"""`detectors.compare`: the mAP, latency and size of finished runs."""

import json
import logging
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detectors.config.plan import CONFIG_FILE
from detectors.datasets.demo import draw_scene
from detectors.datasets.holdout import SPLIT_FILE, read_split_file
from detectors.datasets.provenance import resolve_training_images
from detectors.datasets.training_images import count_trained_images
from detectors.detector import Detector
from detectors.engine.resume import read_run_config
from detectors.errors import ConfigError, DataError, validate_choice
from detectors.files import read_json, write_json
from detectors.io.image import read_image
from detectors.keywords import validate_keywords
from detectors.output import OutputDirectory
from detectors.preprocessing import Pixels
from detectors.visualization.console import track_progress
from detectors.visualization.plots import plot_comparison
from detectors.weights import load_weights

logger = logging.getLogger(__name__)
MIN_BENCHMARK_SECONDS, MIN_REPEATS = 1.0, 3
COMPARISON_JSON_FILE, COMPARISON_PLOT_FILE = "compare.json", "compare.png"
# Keys that give a run's location or repeat its model name, and so are not part of its row name.
EXCLUDED_KEYS = frozenset(
    {"model", "model.variant", "model.backbone", "model._target_", "output", "resume"}
)
EXCLUDED_SECTIONS = frozenset({"overrides", "automatic", "hydra", "logger", "workers", "cache_gb"})
MAX_IMPLICIT_DIFFERENCES = 3  # per row name, among the keys that were not overridden
RunConfig = Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. `rows` are the records of `compare.json`, by descending mAP."""

    rows: list[dict[str, Any]]
    split: str
    latency_description: str  # the input size and device of the latency measurement

    def save(self, folder: str | Path) -> Path:
        """Write `compare.json` and `compare.png` to `folder`, and return the path of the plot."""
        output_directory = OutputDirectory(
            folder, "compare", [COMPARISON_JSON_FILE, COMPARISON_PLOT_FILE]
        )
        with output_directory.replace_outputs() as staging_directory:
            write_json(staging_directory / COMPARISON_JSON_FILE, self.rows)
            plot_comparison(self.rows, self.split, staging_directory / COMPARISON_PLOT_FILE)
        return output_directory.path / COMPARISON_PLOT_FILE

    def __repr__(self) -> str:
        return "\n".join(
            f"mAP {x['ap']:.3f} {x['milliseconds']:8.1f} ms  {x['name']}" for x in self.rows
        )


@validate_keywords
def compare(
    runs: str | Path | Sequence[str | Path],
    *,
    split: str = "val",
    source: str | Path | None = None,
    device: str | torch.device = "auto",
    precision: str | int = "auto",
) -> Comparison:
    """Compare the finished runs in or under `runs`, and measure their latency.

    Args:
        runs: a directory, or a list of directories.
        split: "val" or "test", the split whose stored metrics are compared.
        source: the image on which latency is measured; by default a generated 640 x 480 image.
    """
    validate_choice("split", split, ["val", "test"])
    directories = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not directories:
        raise ConfigError("runs must name at least one directory; got []")
    roots = [Path(directory).expanduser().resolve() for directory in directories]
    image = (
        read_image(Path(source).expanduser())
        if source
        else draw_scene(np.random.default_rng(0), 640)[0][:480]
    )
    metrics_by_run: dict[Path, dict[str, Any]] = {}
    for root in roots:
        if not (finished_runs := dict(_find_finished_runs(root, split))):
            raise DataError(
                f"runs: {root} contains no finished run; expected a run with best.ckpt and "
                f"{split} metrics, or a directory of them, such as the output of a sweep"
            )
        metrics_by_run |= finished_runs
    common_root = Path(os.path.commonpath(roots))
    configs = [read_run_config(run / CONFIG_FILE) for run in metrics_by_run]
    split_paths = {run: _list_split_paths(run, split) for run in metrics_by_run}
    if any(config["dataset"] != configs[0]["dataset"] for config in configs):
        logger.warning("The runs differ in dataset.*, so their mAP may not be comparable.")
    elif len({frozenset(paths) for paths in split_paths.values() if paths}) > 1:
        logger.warning("The runs differ in their %s images, so mAP may not be comparable.", split)

    rows = []
    for run, metrics in track_progress(
        metrics_by_run.items(), len(metrics_by_run), "Measuring latency"
    ):
        model = load_weights(run / "best.ckpt")
        detector = Detector(model, device=device, precision=precision)
        trained_count = metrics[split].get("trained_on_images")
        if trained_count is None and split_paths[run]:  # releases up to 0.3.0 did not store it
            record = resolve_training_images(
                model.network.weights_info.training_images, run / "best.ckpt"
            )
            trained_count = count_trained_images(record, split_paths[run])
        rows.append(
            {
                "run": str(run.relative_to(common_root)),
                "model": model.network.display_name,
                "ap": metrics[split]["ap"] or 0,
                "ap50": metrics[split]["ap50"] or 0,
                "class_ap": {name: x["ap"] for name, x in metrics[split]["classes"].items()},
                "trained_on_images": trained_count,
                "milliseconds": _measure_latency_ms(detector, image),
                "parameters": sum(parameter.numel() for parameter in model.network.parameters()),
                "train_seconds": metrics["train_seconds"],
            }
        )
    _add_row_names(rows, configs, split)
    height, width = image.shape[:2]
    description = f"one {width} x {height} array to boxes on {detector.device}"
    rows.sort(key=lambda row: -row["ap"])
    _add_class_differences(rows)
    return Comparison(rows, split, description)


def _add_class_differences(rows: list[dict[str, Any]]) -> None:
    """Set "class_ap_difference" to each class's AP minus the first row's; None without both."""
    best_aps = rows[0]["class_ap"]
    for row in rows:
        row["class_ap_difference"] = {
            name: None if ap is None or best_aps.get(name) is None else ap - best_aps[name]
            for name, ap in row["class_ap"].items()
        }


def _add_row_names(rows: list[dict[str, Any]], configs: Sequence[RunConfig], split: str) -> None:
    """Set each row's "settings" to its distinguishing overrides, and its "name" to a unique one."""
    model_names = [row["model"] for row in rows]
    for row, differences in zip(rows, find_config_differences(configs, model_names), strict=True):
        row["settings"] = row["name"] = " ".join(differences)
        if len(set(model_names)) > 1 or not differences:
            row["name"] = " ".join([row["model"], *differences])
    name_counts = Counter(row["name"] for row in rows)
    for row in rows:
        if name_counts[row["name"]] > 1:
            row["name"] += f" ({row['run']})"
        if trained_count := row["trained_on_images"]:
            row["name"] += f" (trained on {trained_count:,} {split} images)"


def find_config_differences(
    configs: Sequence[RunConfig], model_names: Sequence[str]
) -> list[list[str]]:
    """Return, for each run, `key=value` for the keys that distinguish it from the others.

    The keys are those that any run overrides. Runs of one model that are equal in all of these, as
    after an edit to a config file, also get the first keys in which their stored configs differ.
    """
    overrides = [_parse_overrides(config) for config in configs]
    flat_configs = [dict(_flatten_run_config(config)) for config in configs]
    differences: list[list[str]] = [[] for _ in configs]
    for key in _list_compared_keys(overrides):
        values = [
            flat_config.get(key, run_overrides.get(key, "default"))
            for flat_config, run_overrides in zip(flat_configs, overrides, strict=True)
        ]
        for index, text in enumerate(_format_differing_values(key, values)):
            differences[index].append(text)

    indices_by_name: dict[tuple[str, ...], list[int]] = {}
    for index, model_name in enumerate(model_names):
        indices_by_name.setdefault((model_name, *differences[index]), []).append(index)
    for indices in indices_by_name.values():
        group = [flat_configs[index] for index in indices]
        columns = (
            _format_differing_values(key, [config.get(key) for config in group])
            for key in _list_compared_keys(group)
        )
        for column in list(filter(None, columns))[:MAX_IMPLICIT_DIFFERENCES]:
            for index, text in zip(indices, column, strict=True):
                differences[index].append(text)
    return differences


def _parse_overrides(config: RunConfig) -> dict[str, str]:
    """Return the `key=value` overrides stored in `config` as a mapping."""
    parts = (override.lstrip("+~").partition("=") for override in config.get("overrides") or [])
    return {key: value for key, _, value in parts}


def _format_differing_values(key: str, values: Sequence[Any]) -> list[str]:
    """Return `key=value` for each value, or nothing if all are equal. Paths lose their prefix."""
    texts = [
        json.dumps(value) if value is None or isinstance(value, bool) else str(value)
        for value in values
    ]
    if len(set(texts)) == 1:
        return []
    components = zip(*(text.split("/")[:-1] for text in texts if "/" in text), strict=False)
    common_components = takewhile(lambda names: len(set(names)) == 1, components)
    prefix = "".join(f"{names[0]}/" for names in common_components)
    return [f"{key}={text.removeprefix(prefix)}" for text in texts]


def _list_compared_keys(flat_configs: Sequence[RunConfig]) -> list[str]:
    """Return the dotted keys of `flat_configs` that are not excluded, in order of appearance."""
    return [
        key
        for key in dict.fromkeys(key for config in flat_configs for key in config)
        if key not in EXCLUDED_KEYS and key.partition(".")[0] not in EXCLUDED_SECTIONS
    ]


def _flatten_run_config(config: RunConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value); the items of a list of mappings are keyed by their index."""
    for key, value in config.items():
        if isinstance(value, list) and any(isinstance(x, Mapping) for x in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _flatten_run_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _find_finished_runs(root: Path, split: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the directory and metrics of each run with `best.ckpt` and an mAP on `split`."""
    for run in sorted(path.parent for path in root.rglob(CONFIG_FILE)):
        metrics = read_json(run / "metrics.json") if (run / "metrics.json").is_file() else {}
        if "ap" in metrics.get(split, {}) and (run / "best.ckpt").is_file():
            yield run, metrics
        else:
            logger.warning("Skipped %s: it has no %s mAP or no best.ckpt.", run, split)


def _list_split_paths(run_directory: Path, split: str) -> list[str]:
    has_split_file = (run_directory / SPLIT_FILE).is_file()
    return read_split_file(run_directory).get(split, []) if has_split_file else []


def _measure_latency_ms(detector: Detector, image: Pixels) -> float:
    """Return the median latency of `detector.predict` in milliseconds, after one warm-up call."""
    detector.predict(image)
    seconds: list[float] = []
    while len(seconds) < MIN_REPEATS or sum(seconds) < MIN_BENCHMARK_SECONDS:
        start = time.perf_counter()
        detector.predict(image)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)

"""One handler per command. Each imports its API lazily, so no command loads what another needs."""

import json
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from detectors.config.compose import override_config, to_container
from detectors.config.weights import resolve_weight_files
from detectors.distributed import join_ranks, select_rank_device
from detectors.engine.error_handling import is_main_process
from detectors.errors import ConfigError, DataError
from detectors.files import read_json, resolve_output_directory
from detectors.output import OutputDirectory
from detectors.system import pause_garbage_collection
from detectors.visualization.console import (
    console,
    print_class_counts,
    print_comparison,
    print_summary,
    track_progress,
)

if TYPE_CHECKING:
    from detectors.detector import Detector


DETECTION_KEYS = "confidence", "classes", "iou", "agnostic", "max_detections", "tile", "overlap"
SERVE_KEYS = *DETECTION_KEYS, "batch_size", "max_body_mb", "max_megapixels", "queue_size"
PREDICT_KEYS = (
    *DETECTION_KEYS,
    "track",
    *("every", "limit", "reconnect", "batch_size", "draw", "font", "crops", "labels"),
    *("lines", "zones"),
)
COMMON_EVALUATE_KEYS = "split", "confidence", "max_detections", "min_precision", "min_recall"
WEIGHTS_ONLY_KEYS = "iou", "agnostic", "tile", "overlap", "batch_size"
RESULTS_ONLY_KEYS = ("image_ids",)


def get_required_value(config: DictConfig, key: str, example: str) -> Any:
    """Return `config[key]`, or raise a `ConfigError` that shows the `example` value."""
    if config[key] in (None, ""):
        raise ConfigError(f"{key} is required; add {key}={example}")
    return config[key]


def get_explicit_options(config: DictConfig, keys: Iterable[str]) -> dict[str, Any]:
    """Return the values of the `keys` that are not null, to pass as keyword arguments."""
    return {key: to_container(config[key]) for key in keys if config[key] is not None}


def build_detector(config: DictConfig) -> "Detector":
    """Load the detector that the keys of `conf/detector.yaml` describe."""
    from detectors.detector import Detector

    get_required_value(config, "weights", "runs/NAME/best.ckpt")
    options = {
        key: to_container(config[key]) for key in ("image_size", "device", "precision", "replay")
    }
    options["device"] = select_rank_device(options["device"])
    with pause_garbage_collection():
        return Detector.load(**resolve_weight_files(config), **options)


def resolve_job_directory(config: DictConfig, command: str) -> Path:
    """Return the job's output directory without creating it, so a rejected job leaves nothing."""
    return resolve_output_directory(_get_configured_output(config), command)


def build_job_config(config: DictConfig) -> DictConfig:
    """Return `config` with Hydra's `output` and `overrides`, for use in spawned processes."""
    overrides = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return override_config(
        config, {"output": _get_configured_output(config), "overrides": overrides}
    )


def _get_configured_output(config: DictConfig) -> str | None:
    hydra = HydraConfig.get()
    return hydra.runtime.output_dir if hydra.mode == RunMode.MULTIRUN else config.output


def run_train(config: DictConfig) -> float | None:
    """Train, and return the best checkpoint's validation mAP for a sweeper to maximize."""
    with pause_garbage_collection():
        from detectors.engine.train import train_from_config

    run = train_from_config(build_job_config(config))
    if not is_main_process():
        return None
    script, predict_command = Path(sys.argv[0]), "detectors predict"
    if script.name == "train.py":
        predict_command = shlex.join(["python", str(script.with_name("predict.py"))])
    image_path = read_json(run.folder / "split.json")["val"][0]
    arguments = [f"weights={Path(run.plan.output, 'best.ckpt')}", f"source={image_path}"]
    console.print(f"Try next:\n  {predict_command} {shlex.join(arguments)}")
    return run.metrics["val"]["ap"] or 0.0


def run_pretrain(config: DictConfig) -> float | None:
    """Pretrain a backbone, and return its best validation accuracy for a sweeper to maximize."""
    from detectors.config.instantiate import resolve_target
    from detectors.engine.train import pretrain_from_config

    run = pretrain_from_config(build_job_config(config))
    if not is_main_process():
        return None
    accuracy = run.metrics["val"]["accuracy"]
    model_name = resolve_target(config.model._target_).name
    arguments = shlex.join([f"model={model_name}", f"weights={run.folder / 'best.ckpt'}"])
    console.print(
        f"\nBest accuracy {accuracy:.3f}. Try next:\n"
        f"  detectors train {arguments} dataset.root=DIRECTORY"
    )
    return accuracy


def run_predict(config: DictConfig) -> None:
    """Write the detections for `source`; raise afterwards if any file could not be read."""
    source = str(get_required_value(config, "source", "IMAGE_VIDEO_OR_DIRECTORY"))
    is_camera = source.isdecimal() and len(source) < 3 and not Path(source).exists()
    options = get_explicit_options(config, PREDICT_KEYS)
    options |= {
        key: _parse_mapping(key, options[key]) for key in ("lines", "zones") if key in options
    }
    with join_ranks():
        summary = build_detector(config).predict_to(
            resolve_job_directory(config, "predict"),
            int(source) if is_camera else source,
            **options,
        )
    console.print(str(summary))
    if summary.failures and is_main_process():
        file_count = len(summary.listing.files)
        if file_count < 2:
            raise summary.failures[0]
        raise DataError(
            f"{len(summary.failures):,} of {file_count:,} files could not be read in full; see "
            "above"
        )


def _parse_mapping(key: str, value: Any) -> Any:
    """Parse `{name:[...]}`, which arrives as text because Hydra accepts only ASCII names."""
    try:
        return yaml.load(value, yaml.BaseLoader) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise ConfigError(f"{key} must have the form {{name:[[x,y],[x,y]]}}; got {value}") from None


def run_evaluate(config: DictConfig) -> float:
    """Evaluate `weights` or saved `results`, write the report, and return the mAP."""
    from detectors.engine.build import build_dataset
    from detectors.evaluation.evaluator import evaluate_results
    from detectors.evaluation.scores import print_metrics

    output_path = resolve_job_directory(config, "evaluate")
    _check_evaluation_output(config, output_path)
    if bool(config.weights) == bool(config.results):
        raise ConfigError("set either weights=runs/NAME/best.ckpt or results=detections.jsonl")
    has_results = config.results or config.weights.lower().endswith((".json", ".jsonl"))
    unused_keys = (*WEIGHTS_ONLY_KEYS, "image_size") if has_results else RESULTS_ONLY_KEYS
    if unused_options := get_explicit_options(config, unused_keys):
        required_key = "weights" if has_results else "results"
        raise ConfigError(f"{', '.join(unused_options)} can only be used with {required_key}=")
    with join_ranks():
        detector = None if has_results else build_detector(config)
        dataset = build_dataset(config)
        print_summary(dataset.format_summary())
        if detector:
            options = get_explicit_options(config, COMMON_EVALUATE_KEYS + WEIGHTS_ONLY_KEYS)
            scores = detector.evaluate(dataset, **options)
        else:
            options = get_explicit_options(config, COMMON_EVALUATE_KEYS + RESULTS_ONLY_KEYS)
            scores = evaluate_results(config.results or config.weights, dataset, **options)
    if not is_main_process():
        return scores.ap
    report_path = scores.save(output_path)

    print_metrics(scores.split, scores.metrics, scores.analysis.best_f1)
    lines = [""]
    if scores.analysis.curves:
        template = "Pascal VOC mAP50: {voc_11_point:.3f} (11-point), {voc_area:.3f} (all-point)"
        lines.append(template.format(**scores.analysis.voc_metrics))
    console.print("\n".join([*lines, *scores.notes, f"Report: {report_path}"]))
    return scores.ap


def _check_evaluation_output(config: DictConfig, output_path: Path) -> None:
    """Raise if writing to `output_path` would replace a run's metrics or the evaluated file."""
    from detectors.evaluation.scores import OUTPUT_FILES

    if (output_path / "last.ckpt").exists():
        raise ConfigError(
            f"output={output_path} holds a training run and its metrics.json; choose another "
            "directory"
        )
    replaced_names = OutputDirectory(output_path, "evaluate", OUTPUT_FILES).list_files(OUTPUT_FILES)
    input_path = Path(config.results or config.weights or "").expanduser().resolve()
    if any((output_path / name).resolve() == input_path for name in replaced_names):
        raise ConfigError(
            f"the outputs in {output_path} would replace {input_path}; change output="
        )


def run_export(config: DictConfig) -> None:
    """Export `weights`, with `dataset` as calibration and verification data if it is set."""
    with pause_garbage_collection():
        from detectors.datasets.reader import NoLabelsError
        from detectors.detector import Detector
        from detectors.engine.build import build_dataset, uses_demo_dataset
        from detectors.export.exporter import EXPORT_SETTING_NAMES

    output_path = resolve_job_directory(config, "export")
    get_required_value(config, "weights", "runs/NAME/best.ckpt")
    detector = Detector.load(**resolve_weight_files(config), device="cpu", precision=32)
    try:
        data = None if uses_demo_dataset(config) else build_dataset(config)
    except NoLabelsError:  # int8 calibration needs only images
        data = to_container(config.dataset.images or config.dataset.root)
    options = get_explicit_options(config, EXPORT_SETTING_NAMES)
    path = detector.export(output_path, data=data, **options)
    command = shlex.join(["detectors", "predict", f"weights={path}", "source=IMAGES"])
    console.print(f"Written to {path}, and checked against PyTorch. Try next:\n  {command}")


def run_serve(config: DictConfig) -> None:
    """Serve `weights` over HTTP until SIGINT or SIGTERM."""
    from detectors.export.backends import import_extra

    if config.output is not None:
        raise ConfigError(f"serve writes no files; remove output={config.output}")
    server = import_extra("detectors.serving.app", "serve")
    app = build_detector(config).build_app(**get_explicit_options(config, SERVE_KEYS))
    server.run_server(app, str(config.host), config.port)


def run_compare(config: DictConfig) -> None:
    """Print and plot the mAP, latency and size of the training runs under `runs`."""
    from detectors.analysis.compare import compare

    output_path = resolve_job_directory(config, "compare")
    runs = get_required_value(config, "runs", "DIRECTORY")
    options = get_explicit_options(config, ("split", "source", "device", "precision"))
    comparison = compare(runs, **options)
    plot_path = comparison.save(output_path)
    print_comparison(comparison.rows)
    console.print(
        f"\nMetrics on {comparison.split}; latency from {comparison.latency_description}.\n"
        f"Plot: {plot_path}"
    )


def run_inspect(config: DictConfig) -> None:
    """Write the dataset report; raise afterwards if the dataset cannot be trained on."""
    from detectors.analysis.inspect import inspect
    from detectors.config.instantiate import instantiate_target
    from detectors.data.transforms import Flip
    from detectors.datasets.classes import find_left_right_pairs
    from detectors.engine.build import build_dataset

    dataset = build_dataset(config, strict=False)
    if config.flip == "auto":
        flip_probability = 0 if find_left_right_pairs(dataset.class_names) else Flip().p
        config = override_config(config, {"flip": flip_probability})
    inspection = inspect(
        dataset,
        resolve_job_directory(config, "inspect"),
        samples=config.samples,
        image_size=to_container(config.image_size),
        tile=config.tile,
        augmentation=instantiate_target(config.augmentation),
    )
    print_summary(inspection.dataset.format_summary())
    splits = inspection.summary["splits"]
    print_class_counts({name: split["classes"] for name, split in splits.items()})
    for line in inspection.advice:
        console.print(line, style="yellow")
    console.print(f"\nReport: {inspection.report}")
    if inspection.errors:
        raise DataError(f"{len(inspection.errors)} of these problems must be fixed before training")


def run_audit(config: DictConfig) -> None:
    """Rank the likely annotation errors of `dataset`, using the predictions of `weights`."""
    from detectors.analysis.audit.api import audit
    from detectors.engine.build import build_dataset

    output_path = resolve_job_directory(config, "audit")
    detector, dataset = build_detector(config), build_dataset(config)
    print_summary(dataset.format_summary())
    options = {key: config[key] for key in ("split", "samples", "tile", "batch_size")}
    console.print(f"\n{audit(detector, dataset, output_path, **options)}")


def run_explain(config: DictConfig) -> None:
    """Write the label assignment report of the model that `train` would start from."""
    from detectors.analysis.explain.api import explain_from_config

    console.print(f"\n{explain_from_config(build_job_config(config))}")


def run_convert(config: DictConfig) -> None:
    """Write `dataset` in the annotation format `to`."""
    from detectors.datasets.convert import convert
    from detectors.datasets.formats import WRITERS
    from detectors.engine.build import build_dataset

    format_name = get_required_value(config, "to", "|".join(WRITERS))
    converted = convert(
        build_dataset(config),
        format_name,
        _get_configured_output(config),
        track=lambda images: track_progress(images, len(images), "Copying images"),
    )
    console.print(repr(converted))


def run_anchors(config: DictConfig) -> None:
    """Cluster anchors, and print the overrides that train with them."""
    from detectors.analysis.anchors import cluster_anchors_from_config

    result = cluster_anchors_from_config(build_job_config(config))
    values = {"image_size": result.image_size, "model.anchors": result.anchors}
    overrides = [
        f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in values.items()
    ]
    console.print(
        f"Mean IoU: {result.mean_iou:.3f} with the clustered anchors, "
        f"{result.default_mean_iou:.3f} with the model's default anchors\n"
        f"Written to {result.folder}. To train with them, add:\n  {shlex.join(overrides)}"
    )

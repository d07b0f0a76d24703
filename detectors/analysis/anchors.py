"""`detectors.anchors`: cluster anchors from a dataset's box sizes, and plot their mean IoU."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from detectors.config.compose import override_config, to_container
from detectors.config.keywords import compose_from_keywords
from detectors.datasets import Dataset
from detectors.datasets.holdout import ensure_validation_split
from detectors.engine.build import build_dataset, build_network
from detectors.engine.planner import select_image_size
from detectors.errors import ConfigError, DataError, validate_int
from detectors.files import resolve_output_directory, write_json
from detectors.keywords import validate_keywords
from detectors.ops.anchors import cluster_anchors, compute_mean_best_iou
from detectors.output import OutputDirectory, find_legacy_files
from detectors.preprocessing import Preprocessing, parse_image_size
from detectors.visualization.console import print_summary
from detectors.visualization.plots import plot_anchors

SUMMARY_FILE, PLOT_FILE = "anchors.json", "anchors.png"
SIGNATURES = dict.fromkeys([SUMMARY_FILE, PLOT_FILE], (SUMMARY_FILE, b"default_mean_iou"))


class AnchorClusteringResult(NamedTuple):
    """The result of `anchors`. A notebook displays it as the plot."""

    anchors: list[list[list[int]]]  # (width, height) by level, as in `model.anchors`
    image_size: Any  # the input size at which the anchors were clustered
    mean_iou: float  # of each box with its best anchor
    default_mean_iou: float  # with the model's default anchors
    folder: Path

    def _repr_png_(self) -> bytes:
        return (self.folder / PLOT_FILE).read_bytes()


@validate_keywords
def anchors(
    model: str,
    data: str | Path | Dataset,
    output: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> AnchorClusteringResult:
    """Cluster the training box sizes, and write `anchors.json` and `anchors.png`.

    Args:
        overrides: config overrides of the command, such as `{"count": 12}`.
    """
    dataset = data if isinstance(data, Dataset) else None
    keywords = {"model": model, "dataset.root": None if dataset else data, "output": output}
    return cluster_anchors_from_config(
        compose_from_keywords("anchors", keywords, overrides), dataset
    )


def cluster_anchors_from_config(
    config: DictConfig, dataset: Dataset | None = None
) -> AnchorClusteringResult:
    """Run `anchors` with a composed `config`; `dataset` replaces the one that it names."""
    directory = resolve_output_directory(config.output, "anchors")
    output_directory = OutputDirectory(
        directory, "anchors", SIGNATURES, adopted_names=find_legacy_files(directory, SIGNATURES)
    )
    if "anchors" not in config.model:
        raise ConfigError(
            "model must have clustered anchors, as yolov2, yolov3, yolov4, yolov5 and yolov7 do; "
            f"got {config.model._target_.rpartition('.')[2]}"
        )
    validate_int("max_count", config.max_count)
    dataset = ensure_validation_split(dataset or build_dataset(config))
    print_summary(dataset.format_summary())
    image_size = to_container(config.image_size) or select_image_size(config, dataset)
    network = build_network(
        override_config(config, {"model.pretrained": False}), len(dataset.class_names)
    )
    network.check_image_size(size := parse_image_size(image_size))
    level_count = len(network.get_buffer("anchors"))
    default_anchors = network.get_buffer("anchors").flatten(0, 1)
    count = len(default_anchors) if config.count is None else config.count
    validate_int("count", count)
    if count % level_count:
        raise ConfigError(
            f"count must be a multiple of {network.display_name}'s {level_count} levels; "
            f"got {count}"
        )
    box_sizes = dataset.splits["train"].compute_box_wh(Preprocessing(size, config.stretch))
    if not len(box_sizes):
        raise DataError(f"the training images have no boxes to cluster ({dataset.description})")

    counts = sorted({*range(1, config.max_count + 1), count})
    clusters = {k: cluster_anchors(box_sizes, k) for k in counts}
    mean_ious = {k: compute_mean_best_iou(box_sizes, clusters[k]) for k in counts}
    by_level = clusters[count].round().int().view(level_count, -1, 2).tolist()
    default_iou = compute_mean_best_iou(box_sizes, default_anchors)
    summary = {"image_size": size, "anchors": by_level, "mean_iou": mean_ious[count]}
    summary |= {"default_mean_iou": default_iou, "by_count": mean_ious}
    with output_directory.replace_outputs() as staging_directory:
        write_json(staging_directory / SUMMARY_FILE, summary)
        plot_path = staging_directory / PLOT_FILE
        plot_anchors(box_sizes, clusters[count], default_anchors, mean_ious, plot_path)
    return AnchorClusteringResult(by_level, image_size, mean_ious[count], default_iou, directory)

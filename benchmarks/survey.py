"""Look for slow cases: time the training of every model, and on several kinds of data.

python benchmarks/survey.py [models] [data]
"""

import sys
import tempfile
from pathlib import Path

from commands import format_table_header, format_table_row, run_training
from synthetic_data import write_coco_dataset

from detectors.models.registry import NETWORK_REGISTRY

COMMON_OVERRIDES = (
    "trainer.max_epochs=2",
    "augmentation.per_batch.0.until=1",
    "model.pretrained=false",
)
DEFAULT_DATASET = {"box_count": 7, "class_count": 3}
DATA_CASES = {
    "640 x 480, 7 boxes, 3 classes": (DEFAULT_DATASET, []),
    "1 class": (DEFAULT_DATASET | {"class_count": 1}, []),
    "80 classes": (DEFAULT_DATASET | {"class_count": 80}, []),
    "100 boxes": (DEFAULT_DATASET | {"box_count": 100}, []),
    "No cache": (DEFAULT_DATASET, ["cache_gb=0"]),
    "160 x 120": (DEFAULT_DATASET | {"longer_side": 160}, []),
    "4,000 x 3,000": (DEFAULT_DATASET | {"longer_side": 4000}, []),
    "4,000 x 3,000, no cache": (DEFAULT_DATASET | {"longer_side": 4000}, ["cache_gb=0"]),
}
COLUMNS = "Training", "Validation and saving", "Start-up", "Peak memory"


def measure_training(title: str, root: Path, *overrides: str) -> None:
    """Train on `root` with `overrides`, and print a table row of `COLUMNS`."""
    run = run_training(f"dataset.root={root}", *COMMON_OVERRIDES, "image_size=320", *overrides)
    overhead_seconds = run["epoch_seconds"] - len(list((root / "train").iterdir())) / run["value"]
    cells = (
        f"{run['value']:.0f} images/s",
        f"{overhead_seconds:.2f} s",
        f"{run['startup_seconds']:.1f} s",
    )
    print(format_table_row([title, *cells, f"{run['peak_gb']:.1f} GB"]), flush=True)


def survey_models(temp_directory: Path) -> None:
    """Measure the training of every model on one dataset."""
    print(format_table_header("Model", *COLUMNS))
    root = write_coco_dataset(temp_directory / "dataset", 32, **DEFAULT_DATASET)
    for name in NETWORK_REGISTRY:
        measure_training(f"`{name}`", root, f"model={name}")


def survey_data(temp_directory: Path) -> None:
    """Measure the training of the default model on each of `DATA_CASES`."""
    print(format_table_header("Data", *COLUMNS))
    for index, (title, (options, overrides)) in enumerate(DATA_CASES.items()):
        measure_training(
            title, write_coco_dataset(temp_directory / str(index), 96, **options), *overrides
        )


def main() -> None:
    for name, survey in {"models": survey_models, "data": survey_data}.items():
        if name in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as directory:
                survey(Path(directory))
            print()


if __name__ == "__main__":
    main()

"""Compare fine-tuning recipes, and cross-validate their selection by the initial AP50.

    python benchmarks/fine_tuning.py yolov5n.pt VOC RACCOON BCCD MASKS

One multirun per dataset trains YOLOv5n with each recipe in conf/fine_tuning. Each dataset then gets
the best recipe of the other dataset with the nearest initial class-agnostic AP50.
"""

import argparse
from pathlib import Path

import torch
from commands import format_table_header, format_table_row, run_command

from detectors import Run
from detectors.data import DetectionData
from detectors.models import YOLOv5
from detectors.tasks.fine_tuning import MAX_PROBE_IMAGES, evaluate_initial_weights
from detectors.weights import load_weights, transfer_weights

FIXED_RECIPES = "low", "medium", "high"
RECIPES = *FIXED_RECIPES, "default"
SIZE_AND_EPOCHS = {"VOC": (192, 3), "Raccoon": (224, 15), "BCCD": (256, 12), "Masks": (320, 8)}


def measure_initial_ap50(weights: Path, root: Path, image_size: int) -> float:
    """Return the class-agnostic AP50 of `weights` on the training images of `root`."""
    data = DetectionData(root, image_size)
    network = YOLOv5(data.num_classes)
    transfer_weights(load_weights(weights), network, data.class_names)
    return evaluate_initial_weights(network, data, MAX_PROBE_IMAGES, torch.device("cpu"))[0]


def run_sweep(
    weights: Path, root: Path, image_size: int, epochs: int, directory: Path
) -> list[float]:
    """Return each recipe's final validation mAP. An existing sweep in `directory` is reused."""
    if not directory.exists():
        run_command(
            "train",
            "--multirun",
            *("--config-dir", Path(__file__).with_name("conf").absolute()),
            f"+fine_tuning={','.join(RECIPES)}",
            *(f"weights={weights}", f"dataset.root={root}", f"image_size={image_size}"),
            *(
                f"epochs={epochs}",
                f"trainer.check_val_every_n_epoch={epochs}",
                f"output={directory}",
            ),
        )
    return [Run(directory / str(job)).history[-1]["val/ap"] for job in range(len(RECIPES))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("datasets", type=Path, nargs=len(SIZE_AND_EPOCHS))
    parser.add_argument("--output", type=Path, default=Path("runs/fine_tuning"))
    args = parser.parse_args()
    initial_ap50, ap_by_dataset = {}, {}
    for (name, (image_size, epochs)), root in zip(
        SIZE_AND_EPOCHS.items(), args.datasets, strict=True
    ):
        initial_ap50[name] = measure_initial_ap50(args.weights, root, image_size)
        ap_by_dataset[name] = run_sweep(args.weights, root, image_size, epochs, args.output / name)

    print(
        format_table_header("Dataset", "Initial AP50", *RECIPES, "Leave-one-out", "Gap to the best")
    )
    for name, recipe_aps in ap_by_dataset.items():
        nearest = min(
            ap_by_dataset.keys() - {name},
            key=lambda other: abs(initial_ap50[other] - initial_ap50[name]),
        )
        recipe_index = max(range(len(FIXED_RECIPES)), key=ap_by_dataset[nearest].__getitem__)
        cells = [f"{initial_ap50[name]:.2f}", *(f"{ap:.3f}" for ap in recipe_aps)]
        gap = max(recipe_aps[: len(FIXED_RECIPES)]) - recipe_aps[recipe_index]
        print(format_table_row([name, *cells, RECIPES[recipe_index], f"{gap:.3f}"]))


if __name__ == "__main__":
    main()

"""Compare training on an uncached directory with training on a torch dataset of the same files.

    python benchmarks/torch_dataset.py DIRECTORY [--epochs 10] [--seeds 3] [--workers N]

The two alternate, once per seed. The rate is the median of all epochs after the first, and the
training loss and the validation mAP are those of the last epoch.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch
from commands import format_table_header, format_table_row
from PIL import Image, ImageOps

import detectors
from detectors.datasets import Split
from detectors.datasets.holdout import ensure_validation_split


class FileDataset(torch.utils.data.Dataset):
    """Decodes the files of `split` with Pillow on every access."""

    def __init__(self, split: Split) -> None:
        self.split = split

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Image.Image, dict]:
        with Image.open(self.split.paths[index]) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        objects = self.split.get_objects(index)
        target = {"boxes": objects["box"], "labels": objects["label"], "iscrowd": objects["crowd"]}
        return image, target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=10, help="at least 2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--image-size", type=int, default=320)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    dataset = ensure_validation_split(detectors.read_dataset(args.directory))
    torch_datasets = {name: FileDataset(dataset.splits[name]) for name in ("train", "val")}
    sources = {
        "directory": {"data": dataset},
        "torch dataset": {"data": torch_datasets, "class_names": list(dataset.class_names)},
    }
    overrides = {
        "cache_gb": 0,
        "workers": "auto" if args.workers is None else args.workers,
        "logger": "none",
        "trainer.check_val_every_n_epoch": args.epochs,
    }
    rows = []
    for seed in range(args.seeds):
        for name, keywords in sources.items():
            with tempfile.TemporaryDirectory() as output:
                history = detectors.train(
                    "yolov5",
                    **keywords,
                    epochs=args.epochs,
                    image_size=args.image_size,
                    seed=seed,
                    output=output,
                    overrides=overrides,
                ).history
            rate = median(row["images_per_second"] for row in history[1:])
            loss, ap = history[-1]["train/loss"], history[-1]["val/ap"]
            rows.append([name, seed, f"{rate:.1f}", f"{loss:.6f}", f"{ap:.3f}"])
    print(format_table_header("Data", "Seed", "Images/s", "Loss", "mAP"))
    print("\n".join(map(format_table_row, rows)))


if __name__ == "__main__":
    main()

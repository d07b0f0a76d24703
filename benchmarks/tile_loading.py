"""Count the decodes and the memory of one tiled epoch on uncached 4,000 x 3,000 images.

python benchmarks/tile_loading.py [--images 20]
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from PIL import Image

from detectors.data import DetectionData, cache
from detectors.datasets import Dataset, Split
from detectors.datasets.dataset import OBJECT_DTYPE
from detectors.datasets.demo import draw_scene

HEIGHT, WIDTH = 3000, 4000


def build_linked_split(path: Path, image_ids: range) -> Split:
    """Return a split of hard links to the image at `path`, with one small box each."""
    paths = [path.with_stem(str(image_id)) for image_id in image_ids]
    for link in paths:
        link.hardlink_to(path)
    objects = np.zeros(len(paths), OBJECT_DTYPE)
    objects["box"] = 2000, 1000, 2030, 1030
    sizes = np.tile([HEIGHT, WIDTH], (len(paths), 1))
    return Split(list(map(str, paths)), sizes, objects, np.arange(len(paths) + 1), image_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20)
    image_count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as temp_directory:
        scene, _ = draw_scene(np.random.default_rng(0), 512)
        Image.fromarray(scene).resize((WIDTH, HEIGHT)).save(
            image_path := Path(temp_directory, "image.jpg")
        )
        splits = {
            "train": build_linked_split(image_path, range(image_count)),
            "val": build_linked_split(image_path, range(-1, 0)),
        }
        dataset = Dataset("copies", ["object"], splits, is_leakage_checked=True)
        loader = DetectionData(dataset, tile=640, workers=0, cache_gb=0).train_dataloader()
        process, crop_count = psutil.Process(), 0
        initial_rss = peak_rss = process.memory_info().rss
        with mock.patch.object(cache, "read_image", wraps=cache.read_image) as decode:
            for batch in loader:
                crop_count, peak_rss = (
                    crop_count + len(batch.images),
                    max(peak_rss, process.memory_info().rss),
                )
    print(
        f"{image_count} images: {crop_count:,} crops from {decode.call_count} decodes, "
        f"{(peak_rss - initial_rss) / 1e9:.2f} GB more memory"
    )


if __name__ == "__main__":
    main()

"""Small datasets of distinct images: colored rectangles on smooth random backgrounds."""

from pathlib import Path

import numpy as np
from PIL import Image

COLORS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230)}
IMAGE_SIZE = 64


def write_rectangles(directory, image_count, seed, class_names=("red", "green")):
    """Write `image_SEED_INDEX.png` with YOLO annotations, and return `directory`."""
    generator = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "classes.txt").write_text("\n".join(class_names))
    for index in range(image_count):
        coarse = Image.fromarray(generator.integers(60, 160, (6, 6), np.uint8))
        pixels, rows = np.array(coarse.resize((IMAGE_SIZE,) * 2, Image.BICUBIC).convert("RGB")), []
        for label in generator.integers(len(class_names), size=2):
            width, height = generator.integers(14, 24, 2)
            x, y = generator.integers(0, IMAGE_SIZE - np.array([width, height]))
            pixels[y : y + height, x : x + width] = COLORS[class_names[label]]
            box = np.array([x + width / 2, y + height / 2, width, height]) / IMAGE_SIZE
            rows.append(" ".join(map(str, [label, *box])))
        Image.fromarray(pixels).save(directory / f"image_{seed}_{index}.png")
        (directory / f"image_{seed}_{index}.txt").write_text("\n".join(rows))
    return directory


def get_image_ids(paths):
    """Return the `SEED_INDEX` of each image, which a renamed copy keeps at the end of its stem."""
    return {"_".join(Path(path).stem.split("_")[-2:]) for path in paths}

import csv
import json

import numpy as np
import torch
from hypothesis import strategies as st
from PIL import Image

from detectors.cli import run_command
from detectors.ops.padding import pad_boxes

# By default, these models run layers on hundreds of regions of each image.
FEW_REGIONS_OVERRIDES = {
    "model=rcnn": ["model.proposals=8", "model.warp_size=32", "task.regions_per_image=4"],
    "model=faster_rcnn": ["task.regions_per_image=8"],
}
seed_strategy = st.integers(0, 2**31 - 1)


def make_random_boxes(count, size=(128, 128), seed=0, min_size=2.0):
    """Return `count` random xyxy boxes inside an image of `size` (height, width)."""
    generator = torch.Generator().manual_seed(seed)
    image_wh = torch.tensor(size[::-1]).float()
    wh = min_size + torch.rand(count, 2, generator=generator) ** 2 * (image_wh - min_size)
    corner = torch.rand(count, 2, generator=generator) * (image_wh - wh)
    return torch.cat([corner, corner + wh], 1)


def make_random_targets(counts, size=(128, 128), classes=3, seed=0, min_size=2.0):
    """Return padded targets with `counts[i]` random boxes in image i."""
    generator = torch.Generator().manual_seed(seed)
    boxes = [
        make_random_boxes(count, size, seed + index, min_size) for index, count in enumerate(counts)
    ]
    return pad_boxes(boxes, [torch.randint(classes, (n,), generator=generator) for n in counts])


def list_match_triples(matches):
    """Return the sorted (image, prior, box) indices of the valid matches."""
    images = torch.arange(len(matches.valid))[:, None].expand_as(matches.valid)
    rows = torch.stack([images, matches.prior_index, matches.gt_index], -1)[matches.valid]
    return sorted(map(tuple, rows.tolist()))


def to_input_tensor(pixels):
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def get_raw_output_maps(output):
    """Return the first image's logits as [A * (5 + C), H, W] maps, keyed by stride."""
    anchors = output.grid.anchors.shape[1]
    return {
        stride: output.logits[0, start : start + rows * columns * anchors]
        .reshape(rows, columns, -1)
        .permute(2, 0, 1)
        for columns, rows, stride, start in output.grid.levels.tolist()
    }


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def write_image(path, width=64, height=48, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def make_voc_xml(objects=(("cat", 4, 5, 30, 40),), width=64, height=48):
    items = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>\n{size}\n{items}</annotation>\n"


def write_voc(directory, stem="a", xml=None):
    write_image(directory / f"{stem}.jpg")
    content = make_voc_xml() if xml is None else xml
    (directory / f"{stem}.xml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )


def list_named_boxes(dataset, split="train"):
    objects = dataset.splits[split].objects
    return [
        (dataset.class_names[label], *box)
        for label, box in zip(objects["label"], objects["box"].tolist(), strict=True)
    ]


def run_cli(name, *arguments, **config_values):
    """Run a command in this process. In a keyword, `__` stands for a dot."""
    overrides = [f"{key.replace('__', '.')}={value}" for key, value in config_values.items()]
    run_command(name, [*arguments, *overrides])


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_metrics_history(directory):
    with (directory / "metrics.csv").open() as file:
        return [{key: float(x) for key, x in row.items() if x} for row in csv.DictReader(file)]


def read_files(directory):
    """Return the content of each file by relative path, without hidden files."""
    names = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        name.as_posix(): (directory / name).read_bytes()
        for name in names
        if not any(part.startswith(".") for part in name.parts)
    }

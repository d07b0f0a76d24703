"""The duplicate search groups transformed copies and video frames, and nothing else."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from detectors.datasets import image_matching, read_dataset
from detectors.datasets.duplicates import (
    DuplicateIndex,
    compute_connected_components,
    find_duplicates,
)
from detectors.datasets.holdout import ensure_validation_split
from tests.datasets.helpers import YOLO_ROW, get_problem_locations, write_files

TRANSFORMS = {
    "flipped": ImageOps.mirror,
    "transposed": lambda image: image.transpose(Image.Transpose.TRANSPOSE),
    "rotated_180": lambda image: image.rotate(180),
    "rotated_90_and_cropped": lambda image: image.rotate(90),
    "rotated_15": lambda image: image.rotate(15, Image.Resampling.BILINEAR),
    "rotated_30_and_expanded": lambda image: image.rotate(30, Image.Resampling.BILINEAR, True),
    "stretched_and_flipped": lambda image: ImageOps.flip(image.resize((96, 96))),
    "letterboxed": lambda image: ImageOps.pad(image, (160, 160), color=(114, 114, 114)),
    "padded_on_one_side": lambda image: ImageOps.pad(image, (240, 90), centering=(0, 0)),
    "flipped_with_a_border": lambda image: ImageOps.expand(ImageOps.mirror(image), 12, "white"),
}


def draw_scene(seed, width=128):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, width // 10, 3), np.uint8)
    return Image.fromarray(cv2.resize(coarse, (width, 90), interpolation=cv2.INTER_CUBIC))


def write_images(directory, images):
    """Save each image under its name with a YOLO annotation, and return the paths."""
    for name, image in images.items():
        write_files(directory, {f"{name}.txt": YOLO_ROW})
        image.save(directory / f"{name}.jpg", quality=85)
    return [str(directory / f"{name}.jpg") for name in images]


def find_groups(paths):
    return compute_connected_components(len(paths), DuplicateIndex(paths).near_duplicates).tolist()


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transformed_copy_is_grouped_with_its_source_only(tmp_path, transform):
    images = {f"a{index}": draw_scene(index) for index in range(10)}
    images |= {f"b{index}": transform(draw_scene(index)) for index in range(10)}
    paths = write_images(tmp_path, images)
    assert find_groups(paths) == 2 * list(range(10))


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(0, 360), st.booleans())
def test_any_rotation_and_flip_is_a_duplicate(seed, angle, is_flipped):
    source = draw_scene(seed)
    copy = (ImageOps.mirror(source) if is_flipped else source).rotate(angle, Image.BILINEAR)
    images = source, draw_scene(seed + 1), copy
    rows = [image_matching.compute_descriptor(np.asarray(image)) for image in images]
    pairs = np.concatenate(find_duplicates(np.array(rows, image_matching.DESCRIPTOR_DTYPE)))
    assert compute_connected_components(3, pairs).tolist() == [0, 1, 0]


@pytest.mark.parametrize("step", [14, 40])
@pytest.mark.parametrize("name", ["clip{clip}_{frame}", "{frame:04}_camera_{letter}"])
def test_the_frames_of_a_panning_clip_are_one_group(tmp_path, name, step):
    images = {
        name.format(clip=clip, frame=frame, letter="abcde"[clip]): draw_scene(clip, 300).crop(
            (step * frame, 0, step * frame + 120, 90)
        )
        for clip in range(5)
        for frame in range(5)
    }
    assert find_groups(write_images(tmp_path, images)) == np.repeat(range(5), 5).tolist()


def test_a_generated_split_cuts_one_panning_clip_into_contiguous_blocks(tmp_path):
    scene = draw_scene(0, 1700)
    frames = {f"frame{x}": scene.crop((30 * x, 0, 30 * x + 120, 90)) for x in range(50)}
    paths = write_images(tmp_path, frames)
    validation_paths = ensure_validation_split(read_dataset(tmp_path)).splits["val"].paths
    is_validation = np.isin(paths, validation_paths)
    assert is_validation.sum() >= 5 * np.diff(is_validation).sum() / 2 > 0


def test_a_clip_that_an_explicit_split_divides_is_reported(tmp_path):
    scene, splits = draw_scene(0, 300), ["train", "val", "train"]
    frames = {
        f"{split}/frame{x}": scene.crop((40 * x, 0, 40 * x + 120, 90))
        for x, split in enumerate(splits)
    }
    write_images(tmp_path, frames | {"val/other": draw_scene(1)})
    (leak,) = get_problem_locations(ensure_validation_split(read_dataset(tmp_path)), "leak")
    assert "frame1.jpg (val)" in leak


def test_a_flat_background_around_an_object_is_not_padding():
    pixels = cv2.rectangle(np.zeros((120, 120, 3), np.uint8), (5, 5), (65, 65), (255,) * 3, -1)
    thumbnail, _, _ = image_matching.compute_descriptor(pixels)
    assert thumbnail[8, 8] == 255 and thumbnail[24, 24] == 0


def test_distinct_real_images_are_not_grouped_even_when_letterboxed(test_data_directory, tmp_path):
    paths = sorted(map(str, (test_data_directory / "data/voc_small/val").glob("*.jpg")))[:150]
    assert find_groups(paths) == list(range(150))
    padded = {str(x): ImageOps.pad(Image.open(path), (128, 192)) for x, path in enumerate(paths)}
    assert find_groups(write_images(tmp_path, padded)) == list(range(150))

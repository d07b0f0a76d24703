"""Reading `unlabeled=`."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from detectors.datasets import read_dataset
from detectors.datasets.unlabeled import read_unlabeled_images
from detectors.errors import DataError


def write_smooth_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((96, 64), Image.Resampling.BICUBIC).save(path)


def test_held_out_and_annotated_images_and_their_copies_are_excluded(shapes_directory, tmp_path):
    dataset = read_dataset(shapes_directory)
    for name, split in dataset.splits.items():
        shutil.copy(split.paths[0], tmp_path / f"{name}{Path(split.paths[0]).suffix}")
    with Image.open(dataset.splits["val"].paths[1]) as image:
        ImageOps.mirror(image).resize((2 * image.width, 2 * image.height)).save(tmp_path / "a.jpg")
    with pytest.raises(DataError, match="0 images, after excluding 3 validation or test"):
        read_unlabeled_images([str(tmp_path)], dataset, None)
    write_smooth_image(tmp_path / "new.jpg", seed=0)
    split = read_unlabeled_images([str(tmp_path)], dataset, None)
    assert split.paths == [str(tmp_path / "new.jpg")] and split.sizes.tolist() == [[64, 96]]


def test_a_video_is_sampled_and_a_corrupt_file_is_reported(shapes_directory, tmp_path, caplog):
    writer = cv2.VideoWriter(tmp_path / "a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 48))
    for index in range(20):
        writer.write(np.full((48, 64, 3), 10 * index, np.uint8))
    writer.release()
    (tmp_path / "corrupt.jpg").write_bytes(b"\xff\xd8\xff no image")
    files = sorted(tmp_path.iterdir())
    for _ in range(2):  # the second time from the cache
        split = read_unlabeled_images([str(tmp_path)], read_dataset(shapes_directory), None)
        assert [int(Path(path).stem) for path in split.paths] == [0, 5, 10, 15]
    assert "corrupt.jpg" in caplog.text and sorted(tmp_path.iterdir()) == files
    with pytest.raises(DataError, match=r"unlabeled: .* does not exist"):
        read_unlabeled_images([str(tmp_path / "missing")], read_dataset(shapes_directory), None)

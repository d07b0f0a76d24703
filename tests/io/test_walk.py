"""Training and prediction list the same files, since they share one walker."""

import pytest

from detectors.datasets import read_dataset
from detectors.io.walk import IGNORED_NAMES, SkipReason, list_files, list_media
from detectors.output import write_output_marker
from tests.datasets.helpers import make_yolo_files, write_files


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_ignored_names_are_skipped_by_training_and_prediction(tmp_path, pattern):
    ignored = {f"{name}/a.jpg/thumbnail.jpg": None for name in IGNORED_NAMES}
    write_files(tmp_path, make_yolo_files("a") | ignored | {"._a.jpg": None})
    listing = list_media(tmp_path / pattern)
    assert listing.files == [tmp_path / "a.jpg"]
    assert listing.skipped_paths == {SkipReason.NOT_MEDIA: [tmp_path / "a.txt"]}
    assert read_dataset(tmp_path).splits["train"].paths == [str(tmp_path / "a.jpg")]


@pytest.mark.parametrize("pattern", ["", "*/*/*.jpg"])
def test_each_skipped_directory_is_reported_once(tmp_path, pattern):
    names = ["day/1/a.jpg", ".cache/1/a.jpg", ".cache/2/a.jpg", "run/1/a.jpg"]
    write_files(tmp_path, dict.fromkeys(names))
    write_output_marker(tmp_path / "run")
    (tmp_path / "day/1/loop").symlink_to(tmp_path)
    listing = list_media(tmp_path / pattern)
    assert listing.files == list(list_files(tmp_path)) == [tmp_path / "day/1/a.jpg"]
    assert listing.skipped_paths[SkipReason.HIDDEN] == [tmp_path / ".cache"]
    assert listing.skipped_paths[SkipReason.OUTPUT] == [tmp_path / "run"]

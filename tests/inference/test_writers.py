from pathlib import Path

import pytest
from PIL import Image

from detectors.datasets import read_dataset
from tests.video_helpers import make_moving_square_frames, write_video


@pytest.mark.parametrize("run_count", [1, 2])  # a repeated job stages its files
def test_video_frames_are_written_as_a_dataset(run_predict_cli, run_count):
    write_video(Path("clip.mp4"), make_moving_square_frames(5))
    for _ in range(run_count):
        records = run_predict_cli("clip.mp4", labels="cvat", every=2, draw=False, confidence=0.5)
    split = read_dataset("out/labels").splits["train"]
    assert [Path(path).name for path in split.paths] == [f"clip-{n:06}.jpg" for n in (0, 2, 4)]
    assert len(split.objects) == sum(len(record["detections"]) for record in records) > 0
    for index, path in enumerate(split.paths):
        x1, y1, x2, y2 = split.get_objects(index)["box"][0]
        red, green, _ = Image.open(path).getpixel(((x1 + x2) // 2, (y1 + y2) // 2))
        assert red > 2 * green
    assert Path("out/labels/train.xml").read_text().count('name="score"') == len(split.objects)
    assert not list(Path("out").glob(".detectors-progress"))

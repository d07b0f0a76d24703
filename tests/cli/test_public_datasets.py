"""Miniature copies of Pascal VOC and COCO, with the directory structure of their archives."""

import json

import pytest

from tests.helpers import make_voc_xml, read_json, run_cli, write_image

pytestmark = pytest.mark.tiny_yolov5
FAST_OVERRIDES = (
    "trainer.max_epochs=1",
    "trainer.check_val_every_n_epoch=1",
    "image_size=64",
    "output=run",
)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_voc_trains_on_both_years_and_is_tested_on_2007(tmp_path, capsys):
    years = {
        "VOC2007": {"train": ["000001"], "val": ["000002", "000003"], "test": ["000004"]},
        # Its other images are labelled for other tasks.
        "VOC2012": {"train": ["2008_01"], "val": ["2008_02", "2008_03"], "other": ["2012_01"]},
    }
    for year, lists in years.items():
        year_directory = tmp_path / "VOCdevkit" / year
        for directory in ("Annotations", "ImageSets/Main", "ImageSets/Segmentation"):
            (year_directory / directory).mkdir(parents=True)
        for stem in (stem for stems in lists.values() for stem in stems):
            write_image(year_directory / f"JPEGImages/{stem}.jpg")
            write_image(year_directory / f"SegmentationClass/{stem}.png")
            (year_directory / f"Annotations/{stem}.xml").write_text(make_voc_xml())
        lists.pop("other", None)
        for name, stems in (lists | {"trainval": lists["train"] + lists["val"]}).items():
            (year_directory / f"ImageSets/Main/{name}.txt").write_text("\n".join(stems))
            (year_directory / f"ImageSets/Main/cat_{name}.txt").write_text(f"{stems[0]}  1\n")
            (year_directory / f"ImageSets/Segmentation/{name}.txt").write_text(stems[0])
    run_cli("train", "experiment=voc", *FAST_OVERRIDES)
    stdout = capsys.readouterr().out
    assert all(x in stdout for x in ("train: 4 images", "val: 2 images", "test: 1 images"))
    assert {"val", "test"} <= read_json(tmp_path / "run/metrics.json").keys()


def test_coco_reads_only_the_boxes_of_2017(tmp_path, capsys):
    (annotations := tmp_path / "data/annotations").mkdir(parents=True)
    for split, ids in {"train2017": [9, 25, 30], "val2017": [139, 285], "test2017": [1]}.items():
        images = [{"id": n, "file_name": f"{n:012}.jpg", "width": 64, "height": 48} for n in ids]
        for image in images:
            write_image(tmp_path / "data" / split / image["file_name"])
        boxes = [{"id": n, "image_id": n, "category_id": 90, "bbox": [4, 5, 20, 30]} for n in ids]
        categories = [{"id": 1, "name": "person"}, {"id": 90, "name": "toothbrush"}]
        content = {"images": images, "annotations": boxes, "categories": categories}
        for prefix in ["image_info"] if "test" in split else ["instances", "person_keypoints"]:
            (annotations / f"{prefix}_{split}.json").write_text(json.dumps(content))
    (annotations / "instances_train2014.json").write_text('{"images": [], "broken"')
    run_cli("train", "experiment=coco", "dataset.root=data", *FAST_OVERRIDES)
    stdout = capsys.readouterr().out
    assert all(x in stdout for x in ("train: 3 images", "val: 2 images", "person, toothbrush"))
    assert "test:" not in stdout

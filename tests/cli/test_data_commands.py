import json
import os
import shutil
import subprocess
import sys
from html import escape
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest

import detectors
from detectors.data import DetectionData
from tests.datasets.helpers import YOLO_ROW, YOLO_ROW_BOX, write_annotated_dataset, write_files
from tests.helpers import make_voc_xml, read_json, run_cli, write_image, write_voc

pytestmark = pytest.mark.tiny_yolov5
MARKUP = "<b>口罩</b><script>alert(1)</script>\"'"


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_inspect_lists_problems_and_escapes_names(tmp_path, capsys):
    root = tmp_path / "数据"
    for index, name in enumerate(
        ["train/a", "train/cut", "train/bad", "train/worse", "val/<i onclick=x>"]
    ):
        write_image(root / f"{name}.jpg", 64 + index)
        (root / f"{name}.txt").write_text("0 .5 .5 .2 .2\n1 .5 .5 .4 .4\n")
    (root / "classes.txt").write_text(f"{MARKUP}\n[bold]dog\n", encoding="utf-8")
    (root / "train/cut.jpg").write_bytes((root / "train/cut.jpg").read_bytes()[:-500])
    (root / "train/bad.txt").write_text("0 .5 .5 .2 .2\n7 .5 .5 .2 .2")
    (root / "train/worse.txt").write_text("0 .5 .5")
    shutil.copy(root / "train/a.jpg", root / "val/copy.jpg")
    with pytest.raises(SystemExit, match="2 of these problems must be fixed"):
        run_cli("inspect", dataset__root=root, output=tmp_path / "out", augmentation="strong")

    summary = read_json(tmp_path / "out/summary.json")
    assert (summary["images"], summary["boxes"]) == (4, 6)
    assert (
        summary["classes"] == {MARKUP: 3, "[bold]dog": 3} and "[bold]dog" in capsys.readouterr().out
    )
    page = ReportParser(tmp_path / "out/report.html")
    for location in (
        "bad.txt, line 2",
        "worse.txt, line 1",
        "cut.jpg cannot be decoded",
        "copy.jpg (val)",
    ):
        assert sum(location in problem["where"] for problem in summary["problems"]) == 1
        assert location in page.text
    assert MARKUP in page.text and "<i onclick=x>.jpg" in page.text
    assert not {"b", "i", "script", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 3 + 8 and all(source.startswith("data:") for source in sources)


def test_inspect_reports_dataset_without_valid_files(tmp_path):
    write_voc(tmp_path / "data", xml=make_voc_xml()[:-9])
    with pytest.raises(SystemExit, match="1 of these problems"):
        run_cli("inspect", dataset__root=tmp_path / "data", output=tmp_path / "out")
    assert "not valid XML" in ReportParser(tmp_path / "out/report.html").text


def test_convert_writes_coco_and_rejects_output_inside_input(tmp_path):
    write_voc(tmp_path / "data")
    run_cli("convert", dataset__root=tmp_path / "data", to="coco", output=tmp_path / "out")
    content = read_json(tmp_path / "out/annotations/instances_train.json")
    assert (
        content["annotations"][0]["bbox"] == [4, 5, 26, 35]
        and (tmp_path / "out/train/a.jpg").is_file()
    )
    with pytest.raises(SystemExit, match="is inside the input"):
        run_cli("convert", dataset__root=tmp_path / "data", to="voc", output=tmp_path / "data/new")
    with pytest.raises(SystemExit, match="to must be one of"):
        run_cli("convert", dataset__root=tmp_path / "data", to="kitti", output=tmp_path / "other")


@pytest.mark.parametrize("name", ["bccd", "facemask", "raccoon", "coco_val80"])
def test_real_datasets_train_from_directory(test_data_directory, tmp_path, name):
    fast_overrides = {
        "image_size": 64,
        "trainer__max_epochs": 1,
        "trainer__limit_train_batches": 2,
        "trainer__limit_val_batches": 1,
    }
    run_cli(
        "train",
        dataset__root=test_data_directory / "data" / name,
        output=tmp_path,
        **fast_overrides,
    )
    assert read_json(tmp_path / "metrics.json")["val"]["images"] > 10


def test_transform_and_flip_overrides_reach_batches(shapes_directory, tmp_path, monkeypatch):
    records, original = [], DetectionData.transfer_batch_to_device

    def record_batch(data, batch, *rest):
        result = original(data, batch, *rest)
        if data.trainer.training:
            records.append(
                (batch, result, [x.p for x in data.augmentation.transforms if "Flip" in str(x)])
            )
        return result

    monkeypatch.setattr(DetectionData, "transfer_batch_to_device", record_batch)
    gray_override = "augmentation.per_image=[{_target_:albumentations.ToGray,p:1}]"
    overrides = {"flip": 0, "batch_size": 1, "sampling": "rare", "trainer__max_epochs": 1}
    run_cli("train", gray_override, dataset__root=shapes_directory, output=tmp_path, **overrides)
    assert len(records) == 17
    for loaded, augmented, flips in records:
        assert loaded.images[:, 0].equal(loaded.images[:, 2]) and flips == [0]
        assert (len(loaded.images), len(augmented.images)) == (4, 1)  # three only fill the mosaic


def test_ascii_locale_supports_unicode_names(tmp_path):
    write_voc(tmp_path / "data", xml=make_voc_xml([("口罩", 4, 5, 30, 40)]))
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "detectors", "inspect", "dataset.root=data", "output=out"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert read_json(tmp_path / "out/summary.json")["classes"] == {"口罩": 1}


def test_evaluation_report_escapes_names(tmp_path):
    write_voc(tmp_path / "data", xml=make_voc_xml([(escape(MARKUP), 4, 5, 30, 40)]))
    detection = {"image_id": "a", "category_id": 1, "bbox": [30, 5, 20, 20], "score": 0.9}
    (tmp_path / "results.json").write_text(json.dumps([detection]))
    run_cli(
        "evaluate",
        results=tmp_path / "results.json",
        dataset__root=tmp_path / "data",
        split="train",
        output=tmp_path / "out",
    )
    page = ReportParser(tmp_path / "out/report.html")
    assert page.text.count(MARKUP) >= 5 and "a.jpg: 1 FN, 1 FP" in page.text
    assert not {"b", "script", "link"} & {tag for tag, _ in page.tags}


def test_command_and_function_merge_datasets_equally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_annotated_dataset(
        "voc",
        tmp_path / "旧 1",
        {"train": {"a": [("小 猫", *YOLO_ROW_BOX)], "b": [("007", *YOLO_ROW_BOX)]}},
    )
    write_annotated_dataset(
        "yolo",
        tmp_path / "2024_01",
        {"val": {"a": [("cat", *YOLO_ROW_BOX)], "b": [("dog", *YOLO_ROW_BOX)]}},
    )
    overrides = (
        "dataset.root=[旧 1,2024_01]",
        "dataset.rename={小 猫:cat}",
        "dataset.keep=[007,cat]",
    )
    run_cli("convert", *overrides, to="csv", output="by_command")
    data = detectors.read_dataset(["旧 1", "2024_01"], rename={"小 猫": "cat"}, keep=["007", "cat"])
    converted = detectors.convert(data, "csv", "in_python")
    for name in ("train.csv", "val.csv"):
        assert (converted.folder / name).read_bytes() == (
            tmp_path / "by_command" / name
        ).read_bytes()
    assert "2 images were renamed" in repr(converted)

    inspection = detectors.inspect(converted, samples=1)
    assert (inspection.summary["images"], inspection.summary["classes"]) == (
        4,
        {"007": 1, "cat": 2},
    )
    assert (
        inspection.report.parent.parent.name == "runs"
        and "data:image/jpeg" in inspection._repr_html_()
    )


def test_inspect_warns_about_small_boxes(tmp_path):
    root = write_annotated_dataset("voc", tmp_path / "set", {"train": {"a": [("cat", 4, 4, 7, 7)]}})
    assert "under 8 pixels" in repr(detectors.inspect(root, tmp_path / "a", image_size=64))
    assert "under 8 pixels" not in repr(detectors.inspect(root, tmp_path / "b", image_size=320))


def test_resume_keeps_value_range_and_split_in_dataset_directory(tmp_path, capsys):
    def write_sample(stem, seed):
        values = np.random.default_rng(seed).integers(0, 2, (6, 8)) * 1000 * (1 + seed % 3)
        cv2.imwrite(str(tmp_path / f"{stem}.png"), np.kron(values, np.ones((8, 8))).astype("u2"))
        write_files(tmp_path, {f"{stem}.txt": f"{seed % 2}{YOLO_ROW[1:]}"})

    for index in range(10):
        write_sample(index, index)
    write_files(tmp_path, {"classes.txt": "left_eye\nright_eye"})
    run_cli("train", dataset__root=tmp_path, output=tmp_path, image_size=64, epochs=1)
    assert "flip=0" in capsys.readouterr().out
    detector = detectors.Detector.load(tmp_path / "best.ckpt")
    assert detector.model.preprocessing.value_range == (0, 3000)

    first_split = read_json(tmp_path / "split.json")
    for index in range(10, 30):
        write_sample(index, index)
    run_cli("train", resume=tmp_path / "last.ckpt", epochs=2)
    resumed_split = read_json(tmp_path / "split.json")
    assert all(set(first_split[name]) < set(resumed_split[name]) for name in ("train", "val"))
    assert len(resumed_split["train"]) + len(resumed_split["val"]) == 30

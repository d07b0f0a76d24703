import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detectors.cli import COMMANDS
from detectors.datasets import read_dataset
from tests.helpers import list_named_boxes, read_files, read_json, run_cli


@pytest.mark.parametrize("arguments", [["--help"], *([name, "--help"] for name in COMMANDS)])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "detectors", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "key=value" in result.stdout and "torch" not in result.stderr


@pytest.mark.parametrize(("confidence", "precision"), [(0.001, "auto"), (0.001, 32), (0.7, "auto")])
def test_evaluation_equals_pycocotools_and_the_official_score(
    test_data_directory, tmp_path, confidence, precision
):
    root, weights = (
        test_data_directory / "data/coco_val80",
        test_data_directory / "weights/yolov5n.pt",
    )
    overrides = {"confidence": confidence, "precision": precision}
    run_cli("evaluate", weights=weights, dataset__root=root, output=tmp_path, **overrides)
    ground_truth = COCO(root / "annotations/instances_val2017.json")
    ground_truth.dataset["info"] = {}
    reference = COCOeval(
        ground_truth, ground_truth.loadRes(str(tmp_path / "coco_results.json")), "bbox"
    )
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    metrics = read_json(tmp_path / "metrics.json")["val"]
    assert list(metrics.values())[:12] == pytest.approx(reference.stats, abs=1e-6)
    assert confidence == 0.7 or metrics["ap"] == pytest.approx(0.317, abs=0.003)


def test_evaluation_rejects_dataset_with_other_classes(
    test_data_directory, shapes_directory, tmp_path
):
    with pytest.raises(SystemExit, match="share no name"):
        run_cli(
            "evaluate",
            weights=test_data_directory / "weights/yolov5n.pt",
            dataset__root=shapes_directory,
            output=tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


def test_repeated_prediction_keeps_paths_distinct_and_skips_corrupt_file(
    test_data_directory, tmp_path
):
    image_path = test_data_directory / "data/coco_val80/val2017/000000005001.jpg"
    names = ["a/1.jpg", "b/1.jpg", "b/1.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(image_path).save(tmp_path / name)
    (tmp_path / "a/0.jpg").write_bytes(image_path.read_bytes()[:9000])
    for _ in range(2):
        with pytest.raises(SystemExit, match="1 of 4 files could not be read"):
            run_cli(
                "predict",
                weights=test_data_directory / "weights/yolov5n.pt",
                source=tmp_path,
                output=tmp_path / "out",
            )
    lines = [
        json.loads(line) for line in (tmp_path / "out/detections.jsonl").read_text().splitlines()
    ]
    assert [line["source"] for line in lines] == [str(tmp_path / name) for name in names]
    assert all(line["detections"][0]["label"] == "person" for line in lines)
    assert all(Image.open(tmp_path / "out/pictures" / name).size == (640, 480) for name in names)


def test_prediction_does_not_overwrite_source(test_data_directory, shapes_directory, tmp_path):
    source = shutil.copytree(shapes_directory / "val", tmp_path / "pictures")
    source_files = read_files(source)
    with pytest.raises(SystemExit, match=r"pictures/val_\d+\.jpg was not written by this command"):
        run_cli(
            "predict",
            weights=test_data_directory / "weights/yolov5n.pt",
            source=source,
            output=tmp_path,
        )
    assert read_files(source) == source_files


def test_clustered_anchors_match_model_and_improve_iou(shapes_directory, tmp_path):
    run_cli("anchors", model="yolov3", dataset__root=shapes_directory, output=tmp_path)
    report = read_json(tmp_path / "anchors.json")
    assert [len(level) for level in report["anchors"]] == [3, 3]
    assert report["mean_iou"] > report["default_mean_iou"]
    assert report["by_count"]["1"] < report["by_count"]["6"] < report["by_count"]["12"]
    assert (tmp_path / "anchors.png").is_file()


@pytest.mark.parametrize("format_name", ["yolo", "coco"])
def test_glob_prediction_writes_annotations_and_crops(test_data_directory, tmp_path, format_name):
    overrides = {
        "weights": test_data_directory / "weights/yolov5n.pt",
        "output": tmp_path,
        "labels": format_name,
    }
    overrides |= {
        "source": test_data_directory / "data/coco_val80/*/00000002*.jpg",
        "crops": True,
        "draw": False,
    }
    run_cli("predict", **overrides)
    lines = [json.loads(line) for line in (tmp_path / "detections.jsonl").read_text().splitlines()]
    expected = [(x["label"], *x["box"]) for line in lines for x in line["detections"]]
    assert len(lines) == 3 and len(list((tmp_path / "crops").rglob("*.jpg"))) == len(expected) > 0
    assert list_named_boxes(read_dataset(tmp_path / "labels")) == [
        pytest.approx(x, abs=0.02) for x in expected
    ]
    next((tmp_path / "labels").rglob("*.jpg")).unlink()
    with pytest.raises(SystemExit, match="is not empty"):
        run_cli("predict", **overrides)


def test_evaluation_outputs_are_valid_inputs(test_data_directory, tmp_path):
    root, weights = (
        test_data_directory / "data/coco_val80",
        test_data_directory / "weights/yolov5n.pt",
    )
    run_cli("evaluate", weights=weights, dataset__root=root, output=tmp_path / "a", image_size=160)
    run_cli(
        "evaluate",
        results=tmp_path / "a/coco_results.json",
        dataset__root=root,
        output=tmp_path / "b",
    )
    first, second = (read_json(tmp_path / name / "metrics.json")["val"] for name in "ab")
    assert all(
        first[key] == pytest.approx(second[key]) for key in ("ap", "voc_11_point", "voc_area")
    )
    thresholds = tmp_path / "a/thresholds.json"
    run_cli(
        "predict",
        weights=weights,
        source=root,
        confidence=thresholds,
        output=tmp_path / "c",
        limit=9,
    )
    lines = (tmp_path / "c/detections.jsonl").read_text().splitlines()
    person_scores = [
        x["score"]
        for line in lines
        for x in json.loads(line)["detections"]
        if x["label"] == "person"
    ]
    assert min(person_scores) >= read_json(thresholds)["person"] != 0.25

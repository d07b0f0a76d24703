"""The reported metrics equal those that prediction gives."""

import itertools
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detectors import Detector, read_dataset
from detectors.datasets.dataset import OBJECT_DTYPE, Dataset, Split
from detectors.datasets.demo import draw_scene
from detectors.datasets.holdout import save_split
from detectors.errors import ConfigError, DataError
from detectors.evaluation.evaluator import compute_threshold_metrics, evaluate_results
from detectors.evaluation.scores import print_metrics
from detectors.ops.boxes import box_iou
from tests.export.helpers import ONE_STAGE_MODELS, make_untrained_model
from tests.helpers import read_json, run_cli
from tests.torch_datasets import Rectangles
from tests.video_helpers import draw_squares, make_square_detector


def make_split(paths, sizes, rows):
    """Return a split from the (boxes, labels) of each image in `rows`."""
    objects = np.zeros(sum(len(boxes) for boxes, _ in rows), OBJECT_DTYPE)
    objects["box"], objects["label"] = (np.concatenate(part) for part in zip(*rows, strict=True))
    objects["area"] = (objects["box"][:, 2:] - objects["box"][:, :2]).prod(1)
    offsets = np.cumsum([0, *(len(boxes) for boxes, _ in rows)])
    return Split(list(map(str, paths)), np.array(sizes), objects, offsets, range(1, len(rows) + 1))


def assert_prediction_matches_report(detector, split, names, directory, **options):
    """Recompute precision and recall independently of the package's matching."""
    (report,) = read_json(directory / "metrics.json").values()
    detection_counts, tp_counts, gt_counts = Counter(), Counter(), Counter()
    results = detector.predict(split.paths, confidence=directory / "thresholds.json", **options)
    for index, result in enumerate(results):
        objects = split.get_objects(index)
        gt_names = [names[label] for label in objects["label"]]
        ious = box_iou(result.boxes[:, None].double(), torch.from_numpy(objects["box"].copy()))
        ious *= torch.tensor([[x == y for y in gt_names] for x in result.names]).view_as(ious)
        tp_counts.update(
            gt_names[x] for x in {int(row.argmax()) for row in ious if row.max() >= 0.5}
        )
        detection_counts.update(result.names)
        gt_counts.update(gt_names)
    reported = {name: row["best_f1"] for name, row in report["classes"].items() if row["best_f1"]}
    assert (
        sum(tp_counts.values()) > 0
        and reported.keys() == read_json(directory / "thresholds.json").keys()
    )
    for name, row in reported.items():
        assert row["detections"] == detection_counts[name]
        assert row["precision"] == (
            tp_counts[name] / detection_counts[name] if detection_counts[name] else None
        )
        assert row["recall"] == tp_counts[name] / gt_counts[name]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in [*ONE_STAGE_MODELS, "FasterRCNN", "RCNN"]),
        ("YOLOv3", {"max_detections": 12}),
        ("YOLOv3", {"tile": 96, "agnostic": True, "max_detections": 30}),
    ],
    ids=str,
)
def test_predicting_with_the_thresholds_gives_the_reported_precision_and_recall(
    name, options, tmp_path
):
    model = make_untrained_model(name, is_narrow=name not in ("YOLOv5", "YOLOX", "RCNN"))
    paths = [tmp_path / f"{n}.png" for n in range(3)]
    sizes = [(72, 128), (128, 90), (128, 128)]
    for seed, (path, (height, width)) in enumerate(zip(paths, sizes, strict=True)):
        Image.fromarray(draw_scene(np.random.default_rng(seed), 128)[0][:height, :width]).save(path)
    detector = Detector(model, device="cpu")
    # Half of its detections become ground truth, for true and false positives at many scores.
    pseudo_labels = [
        x[:24:2] for x in detector.predict(paths, confidence=0.001, tile=options.get("tile"))
    ]
    split = make_split(paths, sizes, [(x.boxes, x.labels) for x in pseudo_labels])
    detector.evaluate(Dataset("", model.class_names, {"val": split}), **options).save(
        tmp_path / "out"
    )
    assert_prediction_matches_report(
        detector, split, model.class_names, tmp_path / "out", **options
    )


def write_dataset(directory, count=12, first=1, brightness=230):
    """Write images that each have an annotated red square and a dimmer, unannotated one."""
    directory.mkdir(parents=True)
    for number in range(first, first + count):
        x = 8 * (number % 13)
        pixels = draw_squares(((brightness, 30, 30), x, 8), ((brightness - 60, 30, 30), 40, 40))
        Image.fromarray(pixels).save(directory / f"{number}.png")
        (directory / f"{number}.txt").write_text(
            f"0 {(x + 6) / 128} {14 / 64} {12 / 128} {12 / 64}"
        )
    (directory / "classes.txt").write_text("red\n")
    return directory


def test_thresholds_are_never_chosen_on_a_test_split(square_detector, tmp_path):
    write_dataset(tmp_path / "set/val", 3)
    write_dataset(tmp_path / "set/test", 3, first=5, brightness=190)
    on_val, on_test = (
        square_detector.evaluate(tmp_path / "set", split) for split in ("val", "test")
    )
    assert on_test.thresholds == on_val.thresholds == {"red": pytest.approx(200 / 256)}
    assert on_test.ap == pytest.approx(1) and on_test.classes["red"]["best_f1"]["recall"] == 0

    on_val.save(tmp_path / "out")
    shutil.rmtree(tmp_path / "set/val")
    (test_only := square_detector.evaluate(tmp_path / "set")).save(tmp_path / "out")
    assert test_only.split == "test" and not (tmp_path / "out/thresholds.json").exists()
    assert test_only.classes["red"]["best_f1"]["precision"] == 0.5 and "never chosen" in repr(
        test_only
    )


def test_dataset_without_splits_excludes_training_images(tmp_path):
    detector, root = make_square_detector(), write_dataset(tmp_path / "set")
    scores = detector.evaluate(root)
    assert scores.metrics.image_count == 12 and "evaluated all 12" in repr(scores)

    dataset, is_val = read_dataset(root), np.arange(12) >= 9
    train_split = dataset.splits["train"]
    (run := tmp_path / "run").mkdir()
    save_split(
        replace(
            dataset,
            splits={
                "train": train_split.select_images(~is_val),
                "val": train_split.select_images(is_val),
            },
        ),
        run,
    )
    detector.weights = run / "best.ckpt"
    for split in (None, "val"):
        scores = detector.evaluate(root, split)
        assert list(scores.split_selection.split.paths) == train_split.paths[
            9:
        ] and "excluded the 9 images" in repr(scores)
    assert detector.evaluate(root, "all").metrics.image_count == 12
    other = detector.evaluate(write_dataset(tmp_path / "other", 5, first=20)).split_selection.split
    # 23.png and 24.png have the content of the training images 10.png and 11.png.
    assert [Path(path).stem for path in other.paths] == ["20", "21", "22"]

    scores.save(tmp_path / "out")
    reloaded = evaluate_results(tmp_path / "out/coco_results.json", root)
    assert reloaded.metrics.image_count == 3 and reloaded.ap == scores.ap == pytest.approx(1)


def test_crowded_images_raise_max_detections_and_keep_standard_ap(tmp_path):
    corners = np.array([(x, y) for x in range(0, 240, 16) for y in range(0, 160, 16)])
    pixels = draw_squares(*(("red", x, y) for x, y in corners), width=256, height=256)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    split = make_split(
        [tmp_path / "a.png"], [(256, 256)], [(np.hstack([corners, corners + 12]), [0] * 150)]
    )
    detector, dataset = make_square_detector(size=256), Dataset("", ["red"], {"val": split})
    raised, standard = detector.evaluate(dataset), detector.evaluate(dataset, max_detections=100)
    assert raised.ap == pytest.approx(1) and "up to 300 detections" in repr(raised)
    assert (
        raised.to_json()["at_100_detections"]["ap"] == standard.ap == pytest.approx(2 / 3, abs=0.01)
    )
    assert "limits their recall" in repr(standard)


def test_evaluation_uses_explicit_or_stored_tile_size(tmp_path):
    Image.fromarray(draw_squares(("red", 700, 300), width=1024, height=512, side=8)).save(
        tmp_path / "a.png"
    )
    split = make_split([tmp_path / "a.png"], [(512, 1024)], [([[700, 300, 708, 308]], [0])])
    dataset = Dataset("", ["red"], {"val": split})
    assert (
        make_square_detector().evaluate(dataset).ap
        == make_square_detector(tile=128).evaluate(dataset, tile=False).ap
        == 0
    )
    for scores in (
        make_square_detector().evaluate(dataset, tile=128),
        make_square_detector(tile=128).evaluate(dataset),
    ):
        assert scores.ap == pytest.approx(1)


@pytest.mark.parametrize("layout", ["coco", "yolo", "voc"])
def test_results_accepts_every_prediction_output(run_predict_cli, layout):
    write_dataset(Path("set/train"), 3, first=2)  # its images are named as val's are
    write_dataset(Path("set/val"), 3)
    run_predict_cli("set", output="all", draw=False)
    run_predict_cli("set/val", confidence=0.8, labels=layout, draw=False)
    Path("set").rename("moved")
    files = ["all", "all/detections.jsonl", "out/labels"]
    for results in files + ["out/labels/annotations/instances_train.json"] * (layout == "coco"):
        run_cli("evaluate", results=results, dataset__root="moved", output="scored")
        metrics = read_json(Path("scored/metrics.json"))["val"]
        assert metrics["ap"] == pytest.approx(1) and metrics["images"] == 3


def test_missing_images_and_unknown_classes_are_counted(run_predict_cli):
    write_dataset(Path("set/val"), 4)
    run_predict_cli("set", make_square_detector(["rot", "grün", "blau"]), limit=3)
    notes = " ".join(evaluate_results("out", "set").notes)
    assert (
        "1 of 4 images that the results do not mention" in notes
        and "6 detections of classes" in notes
    )
    with pytest.raises(DataError, match="name no image of the val split"):
        evaluate_results("out", write_dataset(Path("other/val"), 2, first=50).parent)


def test_image_ids_resolve_to_numbers_or_names_or_raise(tmp_path):
    root, path = write_dataset(tmp_path / "set/val").parent, tmp_path / "results.json"

    def compute_ap(to_id, **options):
        detection = {"category_id": 1, "score": 0.9}
        entries = [
            detection | {"image_id": to_id(n), "bbox": [8 * n, 8, 12, 12]} for n in range(1, 13)
        ]
        path.write_text(json.dumps(entries))
        return evaluate_results(path, root, **options).ap

    assert (
        compute_ap(str)
        == compute_ap("{}.png".format)
        == compute_ap(int, image_ids="names")
        == pytest.approx(1)
    )
    assert compute_ap(int, image_ids="numbers") < 0.1
    with pytest.raises(DataError, match="add image_ids=numbers or image_ids=names"):
        compute_ap(int)


def test_report_shows_the_type_of_each_error(square_detector, tmp_path):
    squares = ("red", 4, 4), ("green", 24, 4), ("red", 74, 4), ("red", 100, 40)
    Image.fromarray(draw_squares(*squares)).save(tmp_path / "a.png")
    gt_boxes = [[4, 4, 16, 16], [24, 4, 36, 16], [80, 4, 92, 16], [4, 40, 16, 52]]
    split = make_split([tmp_path / "a.png"], [(64, 128)], [(gt_boxes, [0] * 4)])
    page = (
        square_detector.evaluate(Dataset("", ["red", "green"], {"val": split}))
        .save(tmp_path / "out")
        .read_text()
    )
    for caption in ("CLS: green (GT: red)", "LOC: red", "FP: red", "FN: red"):
        assert page.count(f"<span>{caption}</span>") == 1
    assert page.count('class="mark tp') == 1 and page.count('class="mark target') == 2


def test_saving_replaces_only_an_earlier_evaluation(square_detector, tmp_path):
    scores = square_detector.evaluate(write_dataset(tmp_path / "set", 2))
    assert scores.save(tmp_path / "out") == scores.save(tmp_path / "out")
    (tmp_path / "metrics.json").write_text("mine")
    with pytest.raises(ConfigError, match="not written by this command"):
        scores.save(tmp_path)
    assert (tmp_path / "metrics.json").read_text() == "mine"


def test_terminal_table_shows_precision_and_recall_at_the_threshold(
    square_detector, tmp_path, capsys
):
    write_dataset(tmp_path / "set/val", 3)
    write_dataset(tmp_path / "set/test", 3, first=5, brightness=190)
    dataset = read_dataset(tmp_path / "set")
    scores = square_detector.evaluate(dataset, "test")
    assert scores.metrics.classes["red"]["recall"] == 1  # at any score
    at_thresholds = compute_threshold_metrics(
        square_detector.build_predictor(), dataset, "test", None
    )
    assert at_thresholds == scores.analysis.best_f1
    print_metrics("test", scores.metrics, at_thresholds)
    for text in capsys.readouterr().out, repr(scores):
        rows = [line.split() for line in text.splitlines()]
        assert ["Class", "Boxes", "AP", "AP50", "Threshold", "Precision", "Recall"] in rows
        assert ["red", "3", "1.000", "1.000", "0.781", "-", "0.000"] in rows
        assert text.count("mAP@0.5:0.95") == 1


def make_square_samples(count, label=0):
    """Return samples with an annotated red square and a brighter, unannotated one in the first."""
    samples = []
    for x in range(8, 8 + 16 * count, 16):
        squares = [("red", x, 8), *([((250, 30, 30), 40, 40)] if x == 8 else [])]
        samples.append((draw_squares(*squares), {"boxes": [[x, 8, x + 12, 20]], "labels": [label]}))
    return samples


def test_torch_dataset_has_the_metrics_of_the_same_images_as_files(square_detector, tmp_path):
    samples, paths = make_square_samples(3), [tmp_path / f"{index}.png" for index in range(3)]
    for path, (pixels, _) in zip(paths, samples, strict=True):
        Image.fromarray(pixels).save(path)
    split = make_split(paths, [(64, 128)] * 3, [(x["boxes"], x["labels"]) for _, x in samples])
    expected = square_detector.evaluate(Dataset("", square_detector.class_names, {"val": split}))
    assert expected.ap == pytest.approx(0.75)

    dataset = torch.utils.data.Subset(samples, range(3))
    scores = square_detector.evaluate(dataset)
    assert scores.to_json() == expected.to_json()
    assert "dataset[0]: 1 FP" in scores.save(tmp_path / "out").read_text()
    for data, split_name in [({"val": dataset}, "val"), (dataset, "test"), (dataset, "all")]:
        scores = square_detector.evaluate(data, split_name)
        assert (scores.split, scores.ap) == (split_name, expected.ap)
    renamed = square_detector.evaluate(make_square_samples(3, label=1), class_names=["x", "red"])
    assert renamed.ap == expected.ap


def test_invalid_torch_samples_raise_instead_of_being_skipped(square_detector):
    with pytest.raises(DataError, match=r"dataset\[0\].*labels"):
        square_detector.evaluate(make_square_samples(1, label=3))
    unrepeatable = Rectangles(2, random_fn=itertools.count(0, 0.25).__next__)
    with pytest.raises(DataError, match="need repeatable samples"):
        square_detector.evaluate(unrepeatable)

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detectors.cli import commands
from detectors.errors import ConfigError
from detectors.evaluation.evaluator import evaluate_results
from detectors.evaluation.threshold_selection import Requirement, select_thresholds
from detectors.evaluation.voc import PRCurve
from tests.helpers import make_voc_xml, read_json, run_cli, seed_strategy
from tests.video_helpers import draw_squares


@given(seed_strategy, st.sampled_from(["precision", "recall"]), st.sampled_from([0, 0.5, 0.8, 1]))
def test_threshold_is_the_best_of_an_exhaustive_search(seed, metric, minimum):
    rng = np.random.default_rng(seed)
    scores = np.sort(rng.integers(1, 10, 20) / 10)[::-1]  # with ties
    is_true = (rng.random(20) < scores) | (np.arange(20) == 5)
    box_count = is_true.sum() + rng.integers(3)

    def rank_threshold(threshold):
        kept = is_true[scores > threshold]
        rates = [kept.mean(), kept.sum() / box_count]
        required, other = rates if metric == "precision" else rates[::-1]
        return min(required, minimum), other, required

    curve = PRCurve(scores, is_true.cumsum() / np.arange(1, 21), is_true.cumsum() / box_count)
    threshold = select_thresholds({"cat": curve}, Requirement(metric, minimum))["cat"]
    assert rank_threshold(threshold) == max(map(rank_threshold, scores - 0.01))


def write_scene(directory, name, squares, objects):
    """Write an image of `squares`, annotated with `objects`, each (class name, x, y)."""
    directory.mkdir(exist_ok=True)
    Image.fromarray(draw_squares(*squares)).save(directory / f"{name}.png")
    boxes = [(class_name, x, y, x + 12, y + 12) for class_name, x, y in objects]
    (directory / f"{name}.xml").write_text(make_voc_xml(boxes, 128, 64))


@pytest.fixture
def ranked_dataset(tmp_path):
    """By descending score, red has the outcomes TP, TP, FP, TP, FP, FP, TP, and green FP, TP."""
    for index, is_annotated in enumerate([1, 1, 0, 1, 0, 0, 1]):
        squares = [((250 - 15 * index, 30, 30), 8 + 14 * index, 8)]
        objects = [("red", 8 + 14 * index, 8)] * is_annotated
        if index < 2:
            squares.append(((30, 250 - 50 * index, 30), 40, 40))
            objects += [("green", 40, 40)] * index
        write_scene(tmp_path / "data", index, squares, objects)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("option", "red_count", "note"),
    [
        ({"min_precision": 0.9}, 2, "do not reach min_precision=0.9: green (0.500)."),
        ({"min_precision": 0.7}, 4, "do not reach min_precision=0.7: green (0.500)."),
        ({"min_recall": 0.9}, 7, "Every annotated class reaches min_recall=0.9."),
    ],
)
def test_requirement_selects_thresholds_and_names_failing_classes(
    square_detector, ranked_dataset, tmp_path, monkeypatch, option, red_count, note
):
    monkeypatch.setattr(commands, "build_detector", lambda _: square_detector)
    output = tmp_path / "out"
    run_cli("evaluate", weights="w", dataset__root=ranked_dataset, output=output, **option)
    assert note in read_json(output / "metrics.json")["val"]["notes"][-1]
    results = square_detector.predict(ranked_dataset, confidence=output / "thresholds.json")
    assert Counter(name for x in results for name in x.names) == {"red": red_count, "green": 2}

    square_detector.predict_to(tmp_path / "saved", ranked_dataset, draw=False)
    saved = evaluate_results(tmp_path / "saved", ranked_dataset, **option)
    assert saved.thresholds == pytest.approx(read_json(output / "thresholds.json"), abs=1e-4)
    assert note in saved.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_precision": 90}, "min_precision must be a number from 0 to 1; got 90"),
        ({"min_precision": 0.9, "min_recall": 0.9}, "either min_precision or min_recall"),
        ({"min_recall": 0.9, "confidence": {"red": 0.5}}, "remove those in confidence="),
        ({"min_recall": 0.9, "split": "test"}, "min_recall=0.9 needs a val split"),
    ],
)
def test_invalid_requirement_is_rejected(square_detector, ranked_dataset, options, message):
    if "split" in options:
        ranked_dataset = ranked_dataset.rename(ranked_dataset.with_name("test")).parent
    with pytest.raises(ConfigError, match=message):
        square_detector.evaluate(ranked_dataset, **options)


def test_report_filters_images_and_counts_the_drawn_errors(square_detector, tmp_path, browser_page):
    data = tmp_path / "data"
    for index in range(13):
        squares = [("red", 4 + 6 * index, 4), ("red", 100, 40)]
        write_scene(
            data, f"{index:02}", squares, [("red", 4, 40), ("red", 60, 40), ("red", 105, 45)]
        )
    write_scene(data, "rare", [("green", 20, 20)], [("blue", 20, 20)])
    write_scene(data, "true", [("green", 60, 20)], [("green", 60, 20)])
    scores = square_detector.evaluate(data, confidence=dict.fromkeys(["red", "green", "blue"], 0.5))
    browser_page.goto(scores.save(tmp_path / "out").as_uri())

    def list_visible(selector):
        return browser_page.locator(f".error-images {selector}:visible").all_inner_texts()

    def set_filters(class_name, error_type):
        browser_page.select_option("#class-filter", label=class_name)
        browser_page.select_option("#type-filter", label=error_type)

    totals = "14 of 15 images have errors: 26 FN, 13 FP, 1 CLS, 13 LOC"
    assert list_visible("figcaption") == [f"{x:02}.png: 2 FN, 1 FP, 1 LOC" for x in range(12)]
    assert [len(list_visible(x)) for x in (".fn", ".fp", ".loc")] == [24, 12, 12]
    set_filters("All", "false negative")
    assert list_visible("span") == ["FN: red"] * 24
    set_filters("blue", "All")
    assert list_visible("figcaption") == ["rare.png: 1 CLS"]
    assert list_visible("span") == ["CLS: green (GT: blue)"]
    set_filters("red", "classification error")
    assert not list_visible("figure") and totals in browser_page.inner_text("body")

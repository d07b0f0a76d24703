import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given

from detectors.analysis.audit.ranking import _compute_match_probabilities, find_label_issues
from detectors.datasets.dataset import OBJECT_DTYPE, Split
from detectors.structures import Detections
from tests.helpers import seed_strategy

IS_KNOWN_CLASS = np.ones(3, bool)


def make_clean_dataset(seed, image_count=20):
    """Return 4 annotations per image, and accurate detections with low-score false positives."""
    rng, annotations, detections = np.random.default_rng(seed), [], {}
    for index in range(image_count):
        objects = np.zeros(4, OBJECT_DTYPE)
        corners = rng.uniform(10, 30, (4, 2)) + np.array([[0, 0], [100, 0], [200, 0], [300, 0]])
        objects["box"] = np.hstack([corners, corners + rng.uniform(30, 50, (4, 2))])
        objects["label"] = rng.integers(3, size=4)
        false_positives = np.tile(rng.uniform((0, 100), (360, 150), (6, 2)), 2) + np.array(
            [0, 0, 30, 30]
        )
        detections[index] = Detections(
            torch.tensor(
                np.vstack([objects["box"] + rng.normal(0, 1, (4, 4)), false_positives])
            ).float(),
            torch.tensor([*rng.uniform(0.6, 0.95, 4), *rng.uniform(0.001, 0.05, 6)]).float(),
            torch.tensor([*objects["label"], *rng.integers(3, size=6)]),
        )
        annotations.append(objects)
    return annotations, detections


def make_split(annotations):
    count, offsets = len(annotations), np.cumsum([0, *map(len, annotations)])
    sizes = np.tile([300, 400], (count, 1))
    return Split(
        [str(x) for x in range(count)], sizes, np.concatenate(annotations), offsets, range(count)
    )


@given(seed_strategy)
def test_each_annotation_error_yields_one_top_ranked_issue_of_its_type(seed):
    annotations, detections = make_clean_dataset(seed)
    true_class = annotations[2]["label"][0]
    annotations[0] = annotations[0][1:]
    annotations[1] = np.append(annotations[1], annotations[1][0])
    annotations[1]["box"][-1] = 100, 230, 140, 270
    annotations[2]["label"][0] = (true_class + 1) % 3
    annotations[3]["box"][0, 2:] += 20
    issues = find_label_issues(make_split(annotations), detections, IS_KNOWN_CLASS)
    missing, spurious, wrong, loose = first = sorted(issues[:4], key=lambda x: x.image_index)
    assert [x.issue_type for x in first] == ["missing", "spurious", "wrong_class", "loose"]
    assert missing.box == tuple(detections[0].boxes[0].tolist()) and spurious.prediction is None
    assert (wrong.label, wrong.prediction.label) == (annotations[2]["label"][0], true_class)
    assert loose.box == tuple(annotations[3]["box"][0])
    assert all(x.probability < first[0].probability / 2 for x in issues[4:])


def test_crowds_and_unknown_classes_yield_no_issues():
    annotations, detections = make_clean_dataset(0)
    annotations[0]["crowd"][0], annotations[0]["box"][0] = True, (0, 0, 100, 300)
    annotations[1]["label"][0] = 3
    issues = find_label_issues(
        make_split(annotations), detections, np.array([True, True, True, False])
    )
    assert not [x for x in issues if x.image_index < 2 and x.box[0] < 100 and x.box[1] < 90]


@pytest.mark.parametrize("empty_input", ["annotations", "detections", "both"])
def test_a_single_image_may_lack_annotations_or_detections(empty_input):
    (objects,), detections = make_clean_dataset(0, image_count=1)
    objects = objects if empty_input == "detections" else objects[:0]
    detections = detections if empty_input == "annotations" else {0: detections[0].select(slice(0))}
    issue_types = [
        x.issue_type for x in find_label_issues(make_split([objects]), detections, IS_KNOWN_CLASS)
    ]
    assert (
        issue_types
        == {"annotations": ["missing"] * 4, "detections": ["spurious"] * 4, "both": []}[empty_input]
    )


@given(seed_strategy)
def test_belief_propagation_is_exact_on_a_chain(seed):
    weights = np.random.default_rng(seed).uniform(0, 9, (2, 3)) * [[1, 1, 0], [0, 1, 1]]
    table, exact = np.column_stack([weights, [1, 1]]), np.zeros((2, 4))
    for first, second in itertools.product(range(4), repeat=2):
        if first != second or first == 3:
            exact[[0, 1], [first, second]] += table[0, first] * table[1, second]
    exact /= exact[0].sum()
    pair, unpaired_rows, unpaired_columns = _compute_match_probabilities(weights)
    assert np.column_stack([pair, unpaired_rows]) == pytest.approx(exact)
    assert unpaired_columns == pytest.approx(1 - exact[:, :3].sum(0))


def test_a_split_without_readable_images_yields_no_issues():
    annotations, _ = make_clean_dataset(0, image_count=1)
    assert find_label_issues(make_split(annotations), {}, IS_KNOWN_CLASS) == []


def test_an_ignore_region_hides_only_unannotated_objects():
    annotations, detections = make_clean_dataset(0)
    annotations[0] = annotations[0][1:]
    split = make_split(annotations)
    missing, *_ = find_label_issues(split, detections, IS_KNOWN_CLASS)
    assert (missing.issue_type, missing.image_index) == ("missing", 0)
    split = replace(split, ignore_regions={"0": np.array([[0.0, 0, 400, 90]])})
    issues = find_label_issues(split, detections, IS_KNOWN_CLASS)
    assert all(issue.probability < missing.probability / 2 for issue in issues)

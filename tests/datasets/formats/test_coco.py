import json

import pytest
import torch

from detectors.datasets import read_dataset
from detectors.errors import DataError
from detectors.evaluation.results_io import to_coco_results
from detectors.structures import Detections
from tests.helpers import list_named_boxes, write_image


def write_coco(root, split, categories, modify_content=None):
    """Write a COCO file with one image and one box of the category `dog`."""
    write_image(root / split / f"{split}.jpg")
    content = {
        "images": [{"id": 77, "file_name": f"C:\\old\\{split}.jpg", "width": 64, "height": 48}],
        "categories": [{"id": key, "name": name} for name, key in categories.items()],
        "annotations": [{"image_id": 77, "category_id": categories["dog"], "bbox": [4, 5, 26, 35]}],
    }
    if modify_content:
        modify_content(content)
    (root / f"{split}.json").write_text(json.dumps(content), encoding="utf-8-sig")


def test_categories_are_matched_by_name_and_results_use_the_files_ids(tmp_path):
    write_coco(tmp_path, "train", {"fox": 90, "cat": 0, "dog": 3})
    write_coco(tmp_path, "val", {"dog": 0, "cat": 3})
    dataset = read_dataset(tmp_path)
    assert dataset.class_names == ["cat", "dog", "fox"]
    assert list_named_boxes(dataset) == list_named_boxes(dataset, "val") == [("dog", 4, 5, 30, 40)]
    detections = {0: Detections(torch.tensor([[4.0, 5, 30, 40]]), torch.ones(1), torch.tensor([1]))}
    assert to_coco_results(dataset.splits["val"], dataset.class_names, detections) == [
        {"image_id": 77, "category_id": 0, "bbox": [4, 5, 26, 35], "score": 1}
    ]


def test_ids_and_numbers_can_be_strings(tmp_path):
    def modify_content(content):
        content["annotations"][0] |= {"image_id": "77", "category_id": 1.0, "iscrowd": "0"}
        content["annotations"][0]["bbox"] = ["4", "5", "26.0", "35"]

    write_coco(tmp_path, "train", {"dog": 1}, modify_content)
    dataset = read_dataset(tmp_path)
    assert list_named_boxes(dataset) == [("dog", 4, 5, 30, 40)]
    assert not dataset.splits["train"].objects["crowd"].any()


@pytest.mark.parametrize(
    ("modify_content", "message"),
    [
        (lambda c: c["annotations"][0].update(category_id=2), "annotation 1: category_id 2 is not"),
        (lambda c: c["annotations"][0].update(image_id=1), "annotation 1: image_id 1 is not"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2]), "bbox must be"),
        (lambda c: c["categories"].append({"id": 1, "name": "cat"}), "two entries .* the id 1"),
        (lambda c: c.pop("categories"), 'under "categories"'),
        (lambda c: c["images"][0].update(file_name="gone.jpg"), "annotations without an image"),
    ],
)
def test_invalid_file_error_names_the_record(tmp_path, modify_content, message):
    write_coco(tmp_path, "train", {"dog": 1}, modify_content)
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path)

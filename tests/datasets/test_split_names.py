"""A name that marks a held-out split is not trained on, and an ambiguous name is an error."""

import json

import pytest

from detectors import train
from detectors.datasets import read_dataset
from detectors.datasets.holdout import ensure_validation_split
from detectors.errors import DataError
from detectors.problems import ProblemCode
from tests.datasets.helpers import (
    get_problem_locations,
    get_split_members,
    make_yolo_files,
    write_files,
)
from tests.helpers import run_cli

HELD_OUT_NAMES = [
    ("TrainData", "TestData", "test"),
    ("trainImages", "testImages", "test"),
    ("traindata", "valdata", "val"),
    ("TRAINSET", "TESTSET", "test"),
    ("CatsTrain", "CatsTest", "test"),
    ("cats_train", "cats_test", "test"),
    ("cats", "cats_test", "test"),
    ("train/img", "valid/img", "val"),
    ("train/cats", "val/cats", "val"),
    ("train", "validate", "val"),
    ("train", "eval", "val"),
    ("day", "Evaluation", "val"),
    ("train", "dev", "val"),
    ("train", "holdout", "test"),
    ("day", "held-out", "test"),
]


def write_directories(root, *names):
    return write_files(
        root, make_yolo_files(*(f"{name}/image{index}" for index, name in enumerate(names)))
    )


@pytest.mark.parametrize("is_root_list", [False, True])
@pytest.mark.parametrize(("training_name", "held_out_name", "split"), HELD_OUT_NAMES)
def test_a_held_out_name_selects_its_split(
    tmp_path, training_name, held_out_name, split, is_root_list
):
    write_directories(tmp_path, training_name, held_out_name)
    roots = [tmp_path / training_name, tmp_path / held_out_name]
    assert get_split_members(read_dataset(roots if is_root_list else tmp_path), tmp_path) == {
        "train": [f"{training_name}/image0"],
        split: [f"{held_out_name}/image1"],
    }


@pytest.mark.parametrize(
    "names",
    [
        ("invalid", "valid"),
        ("not_valid", "valid"),
        ("expired", "valid"),
        ("invalid_tickets", "valid_tickets"),
        ("bus", "dev_board"),
        ("dogs", "cats_test"),
    ],
)
def test_an_ambiguous_name_is_an_error_until_splits_is_set(tmp_path, names):
    write_directories(tmp_path, *names)
    with pytest.raises(DataError, match=r"held-out split or a class.*dataset\.splits="):
        read_dataset(tmp_path)
    assert len(read_dataset(tmp_path, splits={"train": "."}).splits["train"]) == 2

    roots = [tmp_path / name for name in names]
    with pytest.raises(DataError, match=r"dataset\.root.*splits:"):
        read_dataset(roots)
    dataset = read_dataset([{"root": root, "splits": {"train": "."}} for root in roots])
    assert len(dataset.splits["train"]) == 2


def test_ambiguous_names_inside_a_split_are_classes(tmp_path):
    write_directories(tmp_path, "train/valid", "train/invalid", "val/valid", "val/invalid")
    assert [len(split) for split in read_dataset(tmp_path).splits.values()] == [2, 2]


def test_a_descriptor_resolves_an_ambiguous_name(tmp_path):
    write_directories(tmp_path, "invalid", "valid")
    write_files(tmp_path, {"data.yaml": "train: valid\neval: invalid\nnames: [a]"})
    expected = {"train": ["valid/image1"], "val": ["invalid/image0"]}
    assert get_split_members(read_dataset(tmp_path), tmp_path) == expected


@pytest.mark.parametrize("names", [("contest", "latest"), ("dev/cats", "work/dogs")])
def test_other_roots_are_training_data(tmp_path, names):
    write_directories(tmp_path, *names)
    assert read_dataset([tmp_path / name for name in names]).splits.keys() == {"train"}


def test_two_keys_for_one_split_must_agree(tmp_path):
    write_directories(tmp_path, "a", "b", "c")
    write_files(tmp_path, {"data.yaml": "train: [a, c]\nval: b\nvalid: ./b\nnames: [x]"})
    assert get_split_members(read_dataset(tmp_path), tmp_path)["val"] == ["b/image1"]

    write_files(tmp_path, {"data.yaml": "train: a\nval: b\nvalid: c\nnames: [x]"})
    with pytest.raises(DataError, match=r"'val' and 'valid'.*dataset\.splits="):
        read_dataset(tmp_path)
    assert len(read_dataset(tmp_path, splits={"train": "a", "val": ["b", "c"]}).splits["val"]) == 2


@pytest.mark.parametrize(
    ("names", "root", "expected"),
    [
        (["bus", "test_tube"], "", "test_tube"),
        (["TestData"], "TestData", "TestData"),
        (["cats_test/images"], "cats_test", "cats_test/images"),
        (["train/test_tube", "val/test_tube"], "", None),
    ],
)
def test_training_on_a_held_out_name_is_reported(tmp_path, names, root, expected):
    write_directories(tmp_path / "data", *names * 5)
    dataset = ensure_validation_split(read_dataset(tmp_path / "data" / root))
    directories = [str(tmp_path / "data" / expected)] if expected else []
    assert get_problem_locations(dataset, ProblemCode.HELD_OUT_DIRECTORY) == directories


@pytest.mark.parametrize(
    ("names", "root"), [(["bus", "test_tube"], ""), (["TestData"], "TestData")]
)
def test_a_held_out_name_is_printed_before_training(tmp_path, monkeypatch, capsys, names, root):
    def interrupt_training(*args, **kwargs):
        raise SystemExit("reached fit")

    monkeypatch.setattr("pytorch_lightning.Trainer.fit", interrupt_training)
    write_directories(tmp_path / "data", *names * 5)
    with pytest.raises(SystemExit, match="reached fit"):
        train("yolov5", tmp_path / "data" / root, output=tmp_path / "run", image_size=64, epochs=1)
    output = " ".join(capsys.readouterr().out.split())
    assert "held-out split; dataset.splits= sets their split: 1" in output


def test_explicit_splits_decide_a_held_out_name(tmp_path):
    write_directories(tmp_path, "bus", "test_tube")
    dataset = read_dataset(tmp_path, splits={"train": "bus", "val": "test_tube"})
    assert get_split_members(dataset, tmp_path)["val"] == ["test_tube/image1"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.yaml", "train: a\nval: b\nval: a\nnames: [x]", "line 3: the key 'val' .* line 2"),
        ("data.yaml", "train: a\nval: b\nnames: {0: x, 0: y}", "line 3: the key '0'"),
        ("obj.data", "train = a\nvalid = b\nTrain = b", "line 3: the key 'train' .* line 1"),
    ],
)
def test_a_repeated_descriptor_key_is_an_error(tmp_path, name, text, message):
    write_files(write_directories(tmp_path, "a", "b"), {name: text})
    with pytest.raises(DataError, match=f"{name}, {message}"):
        read_dataset(tmp_path)


def test_a_problem_code_is_stored_as_its_text(tmp_path):
    dataset = read_dataset(write_files(tmp_path, make_yolo_files("a", "b") | {"b.jpg": b"damaged"}))
    assert "unreadable images, left out" in json.loads(json.dumps(dataset.group_problems_by_kind()))


def test_the_command_line_accepts_splits_for_one_root_of_several(tmp_path, monkeypatch):
    monkeypatch.chdir(write_directories(tmp_path, "dogs", "cats_test"))
    run_cli(
        "convert", "dataset.root=[dogs,{root:cats_test,splits:{test:.}}]", "to=voc", "output=out"
    )
    assert read_dataset("out").splits.keys() == {"train", "test"}

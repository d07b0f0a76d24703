import shutil

import pytest

import detectors
from detectors.analysis.compare import find_config_differences
from detectors.errors import DataError
from detectors.files import read_json, write_json
from tests.helpers import run_cli


def make_config(*overrides, lr=0.01, **values):
    return {
        "overrides": list(overrides),
        "optimizer": {"lr": lr},
        "output": str(overrides),
        **values,
    }


def test_a_default_is_listed_if_another_run_overrides_it():
    configs = [
        make_config("seed=0", "output=a", seed=0),
        make_config("optimizer.lr=1e-3", "output=b", lr=0.001, seed=0),
    ]
    assert find_config_differences(configs, ["m", "m"]) == [
        ["optimizer.lr=0.01"],
        ["optimizer.lr=0.001"],
    ]


def test_groups_use_the_override_and_paths_lose_their_common_prefix():
    configs = [
        make_config("augmentation=none", "weights=x", weights="/home/me/a/best.ckpt"),
        make_config("weights=y", weights="/home/me/b/best.ckpt"),
    ]
    assert find_config_differences(configs, ["m", "m"]) == [
        ["augmentation=none", "weights=a/best.ckpt"],
        ["augmentation=default", "weights=b/best.ckpt"],
    ]


def test_implicit_differences_apply_only_within_one_model():
    configs = [make_config(lr=0.1), make_config(lr=0.2), make_config(lr=0.3)]
    assert find_config_differences(configs, ["m", "m", "n"]) == [
        ["optimizer.lr=0.1"],
        ["optimizer.lr=0.2"],
        [],
    ]


@pytest.mark.tiny_yolov5
def test_a_list_of_runs_is_compared_by_class(shapes_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("detectors.analysis.compare.MIN_BENCHMARK_SECONDS", 0)
    first, second = tmp_path / "a", tmp_path / "more/b"
    detectors.train("yolov5", shapes_directory, epochs=1, image_size=32, output=first)
    shutil.copytree(first, second)
    for run, ap, class_aps in (first, 0.2, (0.3, 0.1, None)), (second, 0.4, (0.2, 0.6, 0.4)):
        metrics = read_json(run / "metrics.json")
        classes = {name: {"ap": x} for name, x in zip("xyz", class_aps, strict=True)}
        metrics["val"] |= {"ap": ap, "classes": classes}
        write_json(run / "metrics.json", metrics)
    best, other = detectors.compare([first, second]).rows
    assert (best["run"], other["run"]) == ("more/b", "a")
    assert other["class_ap_difference"] == pytest.approx({"x": 0.1, "y": -0.5, "z": None})
    run_cli("compare", f"runs=[{first},{second}]", output=tmp_path / "out")
    stdout = capsys.readouterr().out
    assert "+0.100" in stdout and "-0.500" in stdout
    with pytest.raises(DataError, match="missing contains no finished run"):
        detectors.compare([first, tmp_path / "missing"])

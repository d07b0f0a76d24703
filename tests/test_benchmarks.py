"""Run each benchmark script on tiny inputs, and check the form of its report."""

import io
import json
import os
import re
import shutil
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from detectors import Detector, cli, read_dataset, train
from detectors.models import SSD
from detectors.weights import TrainedModel
from detectors.weights.checkpoint import serialize_model
from tests.evaluation.test_evaluator import write_dataset
from tests.export.helpers import make_untrained_model
from tests.helpers import make_voc_xml, write_voc
from tests.video_helpers import make_square_detector

pytestmark = pytest.mark.tiny_yolov5
DIRECTORY = Path(__file__).parents[1] / "benchmarks"
SCRIPT_NAMES = sorted(path.stem for path in DIRECTORY.glob("*.py"))
# Appended to the command lines that the scripts run.
QUICK_ARGUMENTS = {
    "train": ["image_size=64", "epochs=1", "trainer.check_val_every_n_epoch=1", "logger=none"],
    "train_step": ["--size=64", "--batch=2"],
    "selective_search": ["--images=1"],
}
NUMBER = r"\d[\d.,e+-]*"


def call_main(name, *arguments):
    """Run the script `name` in this process, and return its stdout."""
    argv = [name, *map(str, arguments), *QUICK_ARGUMENTS.get(name, [])]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(io.StringIO()) as stdout:
        import_module(name).main()
    return stdout.getvalue()


def run_in_process(command, *_, **__):
    """Replace `commands.run_measured`: run the Python `command` here, with constant usage."""
    usage = {"wall_seconds": 1.0, "startup_seconds": 1.0, "peak_gb": 1.0}
    with redirect_stdout(io.StringIO()) as stdout:
        match list(map(str, command[1:])):
            case ["-m", "detectors", name, *arguments]:
                argv = ["detectors", name, *arguments, *QUICK_ARGUMENTS.get(name, [])]
                with mock.patch.object(sys, "argv", argv):
                    cli.main()
            case ["-c", code, *arguments]:
                with mock.patch.object(sys, "argv", ["-c", *arguments]):
                    exec(code, {})
            case [script, *arguments]:
                print(call_main(Path(script).stem, *arguments), end="")
    return stdout.getvalue(), usage


def set_constants(name, **values):
    """Set existing globals of the script `name`, which is imported again for the next test."""
    module = import_module(name)
    assert values.keys() <= vars(module).keys()
    vars(module).update(values)


def assert_has_row(stdout, *cells):
    """Assert that a row of a Markdown table in `stdout` matches the patterns in `cells`."""
    assert re.search(rf"^\| {' [|] '.join(cells)} \|$", stdout, re.MULTILINE), stdout


def save_model(model, path):
    torch.save({"detector": serialize_model(model)}, path)
    return path


@pytest.fixture(autouse=True)
def script_environment(tmp_path, monkeypatch):
    """Make the scripts importable, and undo their changes to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(DIRECTORY)
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda *_: [0], raising=False)
    monkeypatch.setattr("cv2.setNumThreads", lambda _: None)
    monkeypatch.setattr("detectors.analysis.compare.MIN_BENCHMARK_SECONDS", 0)
    set_constants("commands", run_measured=run_in_process)
    set_constants("timing", WARMUP_IMAGE_COUNT=1, ROUND_COUNT=1, IMAGES_PER_ROUND=1, FILE_COUNT=4)
    with mock.patch.dict(os.environ):
        yield
    for name in SCRIPT_NAMES:
        sys.modules.pop(name, None)


@pytest.fixture
def weights(shapes_directory, tmp_path):
    """Return an untrained checkpoint for the first three classes of `shapes_directory`."""
    class_names = read_dataset(shapes_directory).class_names[:3]
    model = make_untrained_model("YOLOv5")._replace(class_names=class_names)
    return save_model(model, tmp_path / "untrained.ckpt")


@pytest.mark.parametrize("name", SCRIPT_NAMES)
def test_script_imports(name):
    assert import_module(name).__doc__


def test_accuracy_tables(shapes_directory, weights, monkeypatch):
    stdout = call_main("accuracy", "models", shapes_directory, "yolov5")
    assert_has_row(stdout, "`yolov5`", "64", "1", NUMBER, NUMBER, "1 s", ".* ms", ".* M")
    stdout = call_main("accuracy", "voc", shapes_directory, "yolov5")
    assert_has_row(stdout, "`yolov5`", NUMBER, NUMBER)
    stdout = call_main("accuracy", "weights", *[shapes_directory] * 4, weights, "--only=bccd coco")
    assert_has_row(stdout, "BCCD", "COCO", NUMBER, NUMBER)
    monkeypatch.setattr(
        "detectors.engine.build.demo_dataset", lambda: read_dataset(shapes_directory)
    )
    assert_has_row(call_main("accuracy", "demo", "yolov5"), "`yolov5`", "1", NUMBER, NUMBER, "1 s")


def test_audit_counts_injected_errors(shapes_directory, weights):
    set_constants("audit", ERRORS_PER_TYPE=1)
    stdout = call_main("audit", weights, shapes_directory, "--seeds=1")
    assert re.search(rf"^audit: {NUMBER} of 4 ", stdout, re.MULTILINE)


def test_exports_reports_each_precision(shapes_directory, weights):
    stdout = call_main("exports", shapes_directory, weights, "--files", "onnx-32")
    cells = dict(cell.rsplit(" ", 1) for cell in stdout.splitlines()[-1].split(", ")[1:])
    assert list(cells) == ["float32", "bfloat16", "all bfloat16", "onnx-32"]


def test_fine_tuning_compares_recipes(shapes_directory, weights):
    set_constants("fine_tuning", SIZE_AND_EPOCHS={"first": (64, 1), "second": (64, 1)})
    Path("second").symlink_to("first")  # so that the script reuses the first sweep
    stdout = call_main("fine_tuning", weights, shapes_directory, shapes_directory, "--output=.")
    assert_has_row(stdout, "second", *[NUMBER] * 5, "(low|medium|high)", "0.000")


def test_gpu_runs_each_stage_in_a_trial(monkeypatch):
    module, jobs = import_module("gpu"), {}

    def run_job(benchmark, title, *arguments, **_):
        jobs[title] = arguments
        stdout = ""
        if title not in ("tests", "throughput"):  # this suite, and `test_speed_writes_the_row`
            stdout, _ = run_in_process([sys.executable, *arguments])
        benchmark.results.append(module.JobResult(title, "passed", 1, stdout[-80:]))
        return benchmark.results[-1]

    monkeypatch.setattr(module.GPUBenchmark, "run_job", run_job)
    monkeypatch.setattr(Detector, "export", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "exit", exit_mock := mock.Mock())
    stdout = call_main("gpu", "--trial", "--models", "yolov5", "--output=trial")
    assert list(jobs) == ["tests", "yolov5 in 32", "fine-tune", "throughput"]
    assert exit_mock.mock_calls == [mock.call(False)] * 2 and Detector.export.called
    assert re.search(rf"mAP50 {NUMBER}, batch size", stdout) and "Fine-tuning took" in stdout


def test_initial_weights_times_each_network(shapes_directory, weights):
    def run_in_sequence(scripts):
        return {
            name: json.loads(run_in_process([sys.executable, *script.arguments])[0])
            for name, script in scripts.items()
        }

    set_constants(
        "initial_weights", run_interleaved=run_in_sequence, get_imagenet_backbone=lambda *_: None
    )
    stdout = call_main("initial_weights", weights, weights, shapes_directory / "val")
    for name in ("YOLOX-Nano", "YOLOv5n", "YOLOv5n, ImageNet backbone"):
        assert_has_row(stdout, name, f"{NUMBER} ms")


def test_labels_reads_each_format_and_counts_leaks():
    stdout = call_main("labels", "--images=20")
    assert re.findall(r"^(\w+), 20 images: ", stdout, re.M) == import_module("labels").FORMAT_NAMES
    assert "0 of 2 copies leaked" in call_main("labels", "--copies", "--images=20")


def test_latencies_compares_with_torchvision(shapes_directory):
    set_constants("latencies", ROUND_COUNT=1, IMAGES_PER_ROUND=1)
    stdout = call_main("latencies", shapes_directory / "val", "yolov5", "ssd", "--size=64")
    assert_has_row(stdout, "`yolov5`", ".* ms", NUMBER, r".*x\)", "")
    assert_has_row(stdout, "`ssd`", ".* ms", NUMBER, r".*x\)", r".*x\)")


def test_memory_runs_each_job(shapes_directory, weights):
    set_constants("memory", IMAGE_COUNTS=[2], VIDEO_SECONDS=[1], LARGE_IMAGE_SIZE=700)
    stdout = call_main("memory", weights, shapes_directory / "val", "--rate=2")
    assert re.findall(r"^(\d+) .*: 1\.000 GB", stdout, re.MULTILINE) == ["2", "1", "700"]


def test_overfit_reports_ap50():
    set_constants("overfit", CASES={"YOLOv5": (64, 2, {}, {})})
    assert re.search(rf"YOLOv5: mAP50 {NUMBER} in", call_main("overfit"))


def test_prediction_measures_a_tensor_on_the_device(shapes_directory, weights):
    stdout = call_main("prediction", "device", weights, shapes_directory / "val")
    assert json.loads(stdout)["value"] > 0


def test_runtimes_accepts_opencv(shapes_directory, weights):
    with pytest.raises(SystemExit) as raised:
        call_main("runtimes", min((shapes_directory / "val").iterdir()), weights)
    assert raised.value.code is False


@pytest.mark.tiny_yolov5(enabled=False)  # the server is a subprocess
def test_serving_compares_responses_with_predict(shapes_directory, weights):
    arguments = weights, shapes_directory / "val", "--image-size=64", "--rounds=1"
    assert "10 of 10 equal" in call_main("serving", "speed", *arguments)


@pytest.mark.parametrize(
    ("title", "baselines"),
    [
        ("YOLOv5n training", []),
        ("YOLOv5n fine-tuning", []),
        ("JPEG files", []),  # prediction.py
        ("Faster R-CNN step", ["torchvision", "torchvision tuned"]),  # train_step.py
        ("COCO evaluation", ["pycocotools"]),  # evaluation.py
        ("Selective search", []),  # selective_search.py
    ],
)
def test_speed_writes_the_row(shapes_directory, weights, title, baselines):
    set_constants("evaluation", IMAGE_COUNT=8)
    set_constants("train_step", WARMUP_STEPS=0, TIMED_STEPS=1)
    arguments = "--dataset", shapes_directory, "--weights", weights, "--output=.", "--only", title
    call_main("speed", "cpu", *arguments)
    (row,) = json.loads(Path("speed.json").read_text()).values()
    assert list(row["results"]) == ["detectors", *baselines]
    assert all(result["value"] > 0 for result in row["results"].values())
    assert title in Path("speed.md").read_text()


@pytest.mark.tiny_yolov5(enabled=False)
def test_speed_interleaves_latency_in_a_subprocess(shapes_directory, weights):
    del sys.modules["timing"]  # the subprocess has the default number of rounds
    arguments = "--dataset", shapes_directory, "--weights", weights, "--only=480 array"
    assert_has_row(call_main("speed", "cpu", *arguments), ".*", r".* ms \(start-up .* GB\)", "", "")


def test_survey_prints_each_table():
    small_dataset = {"longer_side": 64, "box_count": 1, "class_count": 2}
    set_constants(
        "survey",
        NETWORK_REGISTRY=["yolov5"],
        DEFAULT_DATASET=small_dataset,
        DATA_CASES={"No cache": (small_dataset, ["cache_gb=0", "trainer.limit_train_batches=1"])},
    )
    set_constants("synthetic_data", UNIQUE_IMAGE_COUNT=2)
    stdout = call_main("survey")
    for title in ("`yolov5`", "No cache"):
        assert_has_row(stdout, title, ".* images/s", ".* s", ".* s", "1.0 GB")


def test_synthetic_inputs_of_the_baselines_open(shapes_directory, tmp_path):
    module = import_module("synthetic_data")
    data_yaml = module.write_yolo_dataset(shapes_directory, tmp_path / "yolo")
    assert len(read_dataset(data_yaml).splits["train"]) == 17
    path = module.write_untrained_checkpoint(tmp_path / "a.ckpt", "yolov5", "n", 64)
    assert len(Detector.load(path).class_names) == 80


def test_teacher_prints_each_table(shapes_directory, weights, monkeypatch):
    def train_one_batch(overrides, **keywords):
        overrides = overrides | {"trainer.limit_train_batches": 1}
        return train(**keywords | {"epochs": 1, "image_size": 64}, overrides=overrides)

    monkeypatch.setattr("detectors.train", train_one_batch)
    for name in ("coco_val80", "voc_small", "facemask"):
        Path(name).symlink_to(shapes_directory)
    for index, split in enumerate(["train"] * 4 + ["test"]):
        write_voc(Path("raccoon", split), str(index), make_voc_xml([("raccoon", 4, 5, 30, 40)]))
    shutil.copy(weights, "yolox_nano.pth")
    stdout = call_main("teacher", weights, ".")
    assert_has_row(stdout, "keep-classes-unlabeled", *[NUMBER] * 4)
    for name in ("merge", "tenth-unlabeled", "masks-tenth-unlabeled", "tenth-teacher"):
        assert_has_row(stdout, name, NUMBER, ".*", NUMBER)


def test_tile_loading_counts_decodes():
    set_constants("tile_loading", HEIGHT=1100, WIDTH=2100)
    assert re.search(r"1 images: \d+ crops from 1 decodes", call_main("tile_loading", "--images=1"))


def test_tiles_compares_grids_with_single_images(tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "load", lambda _: make_square_detector())
    stdout = call_main("tiles", "unused.ckpt", write_dataset(tmp_path / "data/val", 2).parent)
    assert "2 single images: mAP 1.000" in stdout and "1 grids with tile=128: mAP" in stdout


def test_torch_dataset_compares_both_sources(shapes_directory):
    stdout = call_main(
        "torch_dataset", shapes_directory, "--epochs=2", "--seeds=1", "--image-size=32"
    )
    assert "| directory | 0 |" in stdout and "| torch dataset | 0 |" in stdout


def test_torchvision_accuracy_trains_with_the_config_of_a_run(shapes_directory):
    network = SSD(4, image_size=64, pretrained=False)
    save_model(TrainedModel(network, [*"abcd"], network.build_preprocessing((64, 64))), "best.ckpt")
    config = {"image_size": 64, "batch_size": 17, "trainer": {"max_epochs": 1}}
    config["dataset"] = {"root": str(shapes_directory)}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert json.loads(call_main("torchvision_accuracy", ".")).keys() == {"ap", "ap50"}


def test_tracking_reports_idf1_and_frame_rate(shapes_directory, weights):
    stdout = call_main("tracking", "ids", "--clips=1")
    assert re.findall(r"every=(\d), detectors: IDF1 0\.\d+", stdout) == ["1", "5"]
    set_constants("tracking", WIDTH=128, HEIGHT=64)
    import_module("tracking").write_clip(shapes_directory / "train", Path("clip.mp4"), 3)
    measurements = json.loads(call_main("tracking", "time", "detectors", weights, "clip.mp4"))
    assert measurements["precision=32"]["value"] > 0


def test_whole_commands_times_a_subprocess(shapes_directory, weights, monkeypatch):
    monkeypatch.setattr("compileall.compile_dir", mock.Mock())
    del sys.modules["commands"]  # restores `run_measured`
    inputs = weights, shapes_directory / "val", shapes_directory
    stdout = call_main("whole_commands", *inputs, "--only=--help", "--rounds=1")
    assert_has_row(stdout, "`--help`", f"{NUMBER} s", "", "")


def test_baseline_scripts_summarize_a_training_run(monkeypatch, capsys):
    """The baselines are AGPL and not installed, so only the shared entry point runs."""
    monkeypatch.setattr(sys, "argv", ["yolov5_peer.py", "train", "data.yaml"])
    timestamps = [0, 5, 6, 8, 9, 11]
    import_module("yolov5_peer").run_benchmark(lambda _: (timestamps, 10, 1), None)
    expected = {"value": 5, "startup_seconds": 4, "epoch_seconds": 3}
    assert json.loads(capsys.readouterr().out).items() >= expected.items()

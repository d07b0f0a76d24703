"""Run every command and snippet of the README and the manual on small synthetic inputs."""

import re
import shlex
import shutil
from functools import partialmethod
from pathlib import Path

import pytest

import detectors
from detectors import Detector
from detectors.cli import run_command
from detectors.engine.train import train
from detectors.io.image import read_image
from detectors.io.video import VideoWriter
from tests.helpers import FEW_REGIONS_OVERRIDES, run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.DOTALL)
COMMAND_PATTERN = re.compile(r"(?:(train|predict)\.py|(?:^|&& )detectors (\w+))(.*)", re.MULTILINE)
QUICK_OVERRIDES = [
    "trainer.max_epochs=1",
    "trainer.limit_train_batches=1",
    "trainer.limit_val_batches=1",
]
QUICK_OVERRIDES += ["image_size=64", "model.pretrained=false"]
# Dynamic shapes take most of an export's time, and are tested separately.
FIXED_SHAPES = {"dynamic_size": False, "batch_size": 1}
# Commands that need a cluster, a large dataset, a network or several processes, or that never end,
# are only composed.
COMPOSE_ONLY_PATTERN = re.compile(
    r"launcher=|VOCdevkit|coco2017|devices=2| serve |rtsp://|https?://"
)


@pytest.fixture(scope="module")
def docs_workspace(shapes_directory, test_data_directory, tmp_path_factory):
    """Create the dataset, media files and trained run that the manual refers to."""
    workspace = tmp_path_factory.mktemp("manual")
    shutil.copytree(shapes_directory, workspace / "my_photos")
    shutil.copytree(shapes_directory / "val", workspace / "holiday")
    for name in ("yolov5n.pt", "yolox_nano.pth"):
        shutil.copy(test_data_directory / "weights" / name, workspace)
    image_path = shutil.copy(min((shapes_directory / "val").iterdir()), workspace / "photo.jpg")
    for name in ("train", "val"):
        shutil.copytree(shapes_directory / name, workspace / "class_folders" / f"class {len(name)}")
    writer = VideoWriter(workspace / "holiday.mp4", 25, 96, 96)
    writer.write(read_image(image_path))
    writer.close()
    run_directory, dataset_root = workspace / "runs/masks", workspace / "my_photos"
    run_cli("train", *QUICK_OVERRIDES, dataset__root=dataset_root, output=run_directory)
    run_cli(
        "evaluate",
        weights=run_directory / "best.ckpt",
        dataset__root=dataset_root,
        output=workspace,
    )
    return workspace


def train_one_batch(*arguments, overrides=None, **keywords):
    """Replace `detectors.train` with a run of one small batch per epoch."""
    if "resume" in keywords:
        return train(*arguments, overrides=overrides, **keywords | {"epochs": 2})
    limits = {"trainer.limit_train_batches": 1, "trainer.limit_val_batches": 1}
    keywords |= {"epochs": 1, "image_size": 64}
    return train(*arguments, overrides=(overrides or {}) | limits, **keywords)


def run_documented_command(line, name, arguments):
    """Run the command `name` from the documented `line`, with overrides that make it quick."""
    if COMPOSE_ONLY_PATTERN.search(line):
        run_command(
            name,
            [x for x in arguments if x != "-m" and "launcher" not in x and "," not in x]
            + ["--cfg", "job"],
        )
        return
    if name in ("train", "pretrain") and "resume=" not in line:
        arguments += QUICK_OVERRIDES + [
            x for key in arguments for x in FEW_REGIONS_OVERRIDES.get(key, [])
        ]
    elif name == "train" and "epochs=" in line:
        arguments.append("epochs=2")
    elif name == "export" and "nms=false" not in line:
        arguments += [f"{key}={value}" for key, value in FIXED_SHAPES.items()]
    run_command(name, arguments)


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if CODE_BLOCK_PATTERN.search(x.read_text("utf-8"))],
    ids=lambda page: page.stem,
)
def test_page_snippets_run(page, docs_workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(docs_workspace, tmp_path / "home"))
    monkeypatch.setenv("DETECTORS_MIRROR", ".")
    monkeypatch.setattr(detectors, "train", train_one_batch, raising=False)
    monkeypatch.setattr(Detector, "export", partialmethod(Detector.export, **FIXED_SHAPES))
    snippet_count, namespace = 0, {"__name__": "manual"}  # shared by a page's snippets
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        if language == "yaml":
            Path("my_conf/experiment").mkdir(parents=True)
            Path("my_conf/experiment/mine.yaml").write_text(code)
        elif language == "python":
            exec(code, namespace)
            snippet_count += 1
        for match in COMMAND_PATTERN.finditer(code) if language == "sh" else ():
            run_documented_command(match[0], match[1] or match[2], shlex.split(match[3]))
            snippet_count += 1
    assert snippet_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]

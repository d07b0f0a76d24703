"""Training images are recognized by content, and never end up in a generated validation split."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from detectors.datasets import read_dataset
from detectors.datasets.holdout import NoUnseenImagesError, ensure_validation_split, save_split
from detectors.datasets.image_hashes import compute_image_hashes, match_hashes
from detectors.datasets.provenance import resolve_training_images
from detectors.datasets.training_images import (
    NO_TRAINING,
    TrainingImages,
    find_seen_images,
    save_sidecar,
)
from detectors.errors import WeightsError
from detectors.evaluation.splits import select_split
from tests.datasets.rectangles import get_image_ids, write_rectangles
from tests.helpers import seed_strategy


def simulate_run(root, record=NO_TRAINING):
    """Return the divided dataset, and the record that a checkpoint would store."""
    dataset = ensure_validation_split(read_dataset(root), record)
    paths = (dataset.splits[name].paths for name in ("train", "val"))
    return dataset, record.merge(TrainingImages.from_paths(*paths))


def list_images(directory):
    return sorted(path for path in directory.rglob("*") if path.suffix in (".png", ".jpg"))


def rename_images(roots, generator, step):
    for path in list_images(roots[0]):
        stem = f"{generator.integers(10**6)}_{path.stem}"
        for file in (path, path.with_suffix(".txt")):
            file.rename(file.with_stem(stem))
    roots[0] = roots[0].rename(roots[0].with_name(f"renamed{step}"))


def copy_images(roots, generator, step):
    roots.append(shutil.copytree(roots[0], roots[0].with_name(f"copy{step}")))


def reencode_images(roots, generator, step):
    for path in list_images(roots[0]):
        image = Image.open(path).resize((int(generator.integers(64, 128)),) * 2)
        path.unlink()
        image.save(path.with_suffix(".jpg"), quality=85)


def add_images(roots, generator, step):
    write_rectangles(list_images(roots[0])[0].parent, 6, seed=10**10 + step)


def merge_dataset(roots, generator, step):
    roots.append(write_rectangles(roots[0].with_name(f"merged{step}"), 6, seed=10**10 + step))


def resplit_images(roots, generator, step):
    for index, path in enumerate(generator.permutation(list_images(roots[0]))):
        (directory := roots[0] / ("train" if index % 3 else "val")).mkdir(exist_ok=True)
        shutil.copy(next(roots[0].glob("classes.txt")), directory)
        for file in (path, path.with_suffix(".txt")):
            file.rename(directory / file.name)


CHANGES = rename_images, copy_images, reencode_images, add_images, merge_dataset, resplit_images


@given(
    seed_strategy, st.lists(st.lists(st.sampled_from(CHANGES), max_size=3), min_size=2, max_size=2)
)
def test_no_change_between_fine_tunes_puts_a_training_image_in_a_holdout(seed, changes_by_run):
    with tempfile.TemporaryDirectory() as directory:
        roots, generator = (
            [write_rectangles(Path(directory, "a"), 12, seed)],
            np.random.default_rng(seed),
        )
        dataset, record = simulate_run(roots)
        trained_ids = get_image_ids(dataset.splits["train"].paths)
        for run_index, changes in enumerate(changes_by_run):
            for index, change in enumerate(changes):
                change(roots, generator, 3 * run_index + index)
            source = read_dataset(roots)
            explicit_paths = set(source.splits["val"].paths if "val" in source.splits else ())
            try:
                choice = select_split(source, None, record)
            except NoUnseenImagesError:
                assert get_image_ids(source.splits["train"].paths) <= trained_ids
                return
            leaks = {x for x in choice.split.paths if get_image_ids([x]) <= trained_ids}
            assert leaks <= explicit_paths and choice.trained_count == len(leaks)

            dataset, record = simulate_run(roots, record)
            generated_paths = set(dataset.splits["val"].paths) - explicit_paths
            trained_ids |= get_image_ids(dataset.splits["train"].paths) - get_image_ids(
                explicit_paths
            )
            assert get_image_ids(generated_paths).isdisjoint(trained_ids)
            trained_ids |= get_image_ids(dataset.splits["train"].paths)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image,
        lambda image: image.resize((150, 90)),
        ImageOps.mirror,
        ImageOps.grayscale,
    ],
)
def test_a_transformed_copy_matches_only_its_original(tmp_path, transform):
    paths = list_images(write_rectangles(tmp_path, 40, seed=0))
    for path in paths:
        transform(Image.open(path)).save(path.with_suffix(".jpg"), quality=60)
    copies = compute_image_hashes([str(path.with_suffix(".jpg")) for path in paths])
    matches = match_hashes(copies, compute_image_hashes(list(map(str, paths[:20]))))
    assert matches.tolist() == [*range(20), *[-1] * 20]


def test_new_frames_of_a_fixed_camera_are_not_training_images(tmp_path):
    (background,) = list_images(write_rectangles(tmp_path, 1, seed=0))
    generator, paths = np.random.default_rng(0), [str(tmp_path / f"{n}.png") for n in range(40)]
    for path in paths:
        pixels = np.asarray(Image.open(background)) + generator.normal(0, 4, (64, 64, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    hashes = compute_image_hashes(paths)
    assert match_hashes(hashes, hashes[:30]).tolist() == [*range(30), *[-1] * 10]


def test_a_cached_hash_does_not_outlive_its_file(tmp_path):
    first, second = map(str, list_images(write_rectangles(tmp_path, 2, seed=0)))
    before = compute_image_hashes([first, second])
    shutil.copy(second, first)
    assert (compute_image_hashes([first, second]) == before[1]).all()


@pytest.mark.parametrize("is_merged", [False, True])
def test_added_images_give_their_fraction_and_earlier_ones_keep_their_side(tmp_path, is_merged):
    before, record = simulate_run(write_rectangles(tmp_path / "old", 20, seed=0))
    if is_merged:
        roots = [tmp_path / "old", write_rectangles(tmp_path / "new", 30, 1, ["blue"])]
    else:
        roots = write_rectangles(tmp_path / "old", 30, seed=1)
    after, _ = simulate_run(roots, record)
    for name in ("train", "val"):
        assert set(before.splits[name].paths) < set(after.splits[name].paths)
    assert 3 <= len(after.splits["val"]) - len(before.splits["val"]) <= 9
    assert set(after.splits["val"].objects["label"]) == set(range(len(after.class_names)))


@pytest.mark.parametrize("splits", [["train", "test"], ["train"], ["."]])
def test_each_dataset_without_a_val_split_contributes_to_it(tmp_path, splits):
    for seed, name in enumerate(["a/train", "a/val", *(f"b/{split}" for split in splits)]):
        write_rectangles(tmp_path / name, 10, seed)
    write_rectangles(tmp_path / "c", 2, seed=9)
    paths = (
        ensure_validation_split(read_dataset([tmp_path / name for name in "abc"]))
        .splits["val"]
        .paths
    )
    sources = [Path(path).relative_to(tmp_path).parts[0] for path in paths]
    assert sources.count("a") == 10 and 1 <= sources.count("b") <= 3 and sources.count("c") == 1


def test_a_dataset_of_only_training_images_has_no_holdout(tmp_path):
    paths = list(map(str, list_images(write_rectangles(tmp_path, 5, seed=0))))
    with pytest.raises(NoUnseenImagesError, match="trained on all 5 images"):
        simulate_run(tmp_path, TrainingImages.from_paths(paths, []))


def write_legacy_run(directory, dataset, weights=None):
    """Write the files from which release 0.3.0's training images can be recovered."""
    directory.mkdir()
    save_split(dataset, directory)
    config = {"weights": weights, "output": directory.name, "model": {}}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory / "best.ckpt"


@pytest.mark.parametrize("renamed", ["data", "data/day2"])
def test_a_split_file_identifies_images_that_have_moved(tmp_path, renamed):
    for seed in (1, 2):
        write_rectangles(tmp_path / f"data/day{seed}", 8, seed)
    before, _ = simulate_run(tmp_path / "data")
    weights = write_legacy_run(tmp_path / "run", before)
    (tmp_path / renamed).rename(tmp_path / f"{renamed}_checked")
    dataset = read_dataset(next(tmp_path.glob("data*")))
    record = resolve_training_images(None, weights, dataset)
    choice = select_split(dataset, None, record)
    assert get_image_ids(choice.split.paths) == get_image_ids(before.splits["val"].paths)
    assert record.is_complete
    without_dataset = resolve_training_images(None, weights)
    assert without_dataset is None if renamed == "data" else not without_dataset.is_complete


def test_split_files_are_followed_through_the_ancestors_of_a_run(tmp_path):
    weights, trained_paths = None, []
    for seed in range(3):
        dataset, _ = simulate_run(write_rectangles(tmp_path / f"data{seed}", 5, seed))
        path = write_legacy_run(tmp_path / f"run{seed}", dataset, weights)
        weights, trained_paths = (
            f"run{seed}/best.ckpt",
            trained_paths + dataset.splits["train"].paths,
        )
    record = resolve_training_images(None, path)
    assert record.is_complete and find_seen_images(record, trained_paths).is_trained.all()
    shutil.rmtree(tmp_path / "run0")
    assert not resolve_training_images(None, path).is_complete


def test_a_sidecar_round_trips_and_a_damaged_one_is_rejected(tmp_path):
    _, record = simulate_run(write_rectangles(tmp_path / "data", 5, seed=0))
    save_sidecar(record, tmp_path / "model.onnx")
    for path in (tmp_path, tmp_path / "model.onnx"):
        assert np.array_equal(resolve_training_images(None, path).trained, record.trained)
    assert resolve_training_images(None, tmp_path / "model.xml") is None
    (tmp_path / "model.onnx.training-images.npz").write_bytes(b"PK")
    with pytest.raises(WeightsError, match="is damaged"):
        resolve_training_images(None, tmp_path / "model.onnx")

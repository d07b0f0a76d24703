"""The overwrite rule and the commits of `OutputDirectory`."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from detectors.datasets.demo import demo_dataset
from detectors.errors import ConfigError, OutputError
from detectors.output import MANIFEST_FILE, STAGING_DIRECTORY, OutputDirectory
from tests.helpers import read_files

NAMES = "model.bin", "model.json", "pictures"
OLD_FILES = {"model.bin": b"old weights", "model.json": b"old names", "pictures/a/1.jpg": b"old"}
NEW_FILES = {"model.bin": b"new weights", "model.json": b"new names", "pictures/2.jpg": b"new"}


def commit_files(directory, files, command="export"):
    with OutputDirectory(directory, command, NAMES).replace_outputs() as staging_directory:
        for name, content in files.items():
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).write_bytes(content)


def test_repeated_job_removes_stale_output_only(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"user")
    commit_files(tmp_path, OLD_FILES)
    commit_files(tmp_path, {"model.bin": b"new"})
    assert read_files(tmp_path) == {"model.bin": b"new", "notes.txt": b"user"}
    assert not (tmp_path / "pictures").exists()


@pytest.mark.parametrize("name", ["model.json", "pictures/a/1.jpg"])
@pytest.mark.parametrize("change", ["edit", "symlink", "dangling symlink", "directory"])
def test_file_changed_by_user_is_not_replaced(tmp_path, name, change):
    commit_files(directory := tmp_path / "out", OLD_FILES)
    (path := directory / name).rename(target := tmp_path / "target")
    if change == "edit":
        path.write_bytes(OLD_FILES[name].upper())
        os.utime(path, (0, 0))
    elif change == "directory":
        path.mkdir()
        (path / "notes.txt").write_bytes(b"user")
    else:
        path.symlink_to(target if change == "symlink" else "missing")
    expected_files = read_files(tmp_path)
    with pytest.raises(ConfigError, match="is not overwritten"):
        commit_files(directory, NEW_FILES)
    assert read_files(tmp_path) == expected_files and os.path.lexists(path)


def test_file_created_during_job_is_not_replaced(tmp_path):
    commit_files(tmp_path, {"model.bin": b"old"})
    output_directory = OutputDirectory(tmp_path, "export", NAMES)
    with pytest.raises(ConfigError), output_directory.replace_outputs() as staging_directory:
        for name in ("model.bin", "model.json"):
            (staging_directory / name).write_bytes(b"new")
        (tmp_path / "model.json").write_bytes(b"user")
    assert read_files(tmp_path) == {"model.bin": b"old", "model.json": b"user"}


def test_output_of_another_command_is_not_replaced(tmp_path):
    commit_files(tmp_path, OLD_FILES, "train")
    with pytest.raises(ConfigError, match="by `detectors train`"):
        commit_files(tmp_path, NEW_FILES, "evaluate")


def test_copied_directory_keeps_its_ownership(tmp_path):
    commit_files(tmp_path / "a", OLD_FILES)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    commit_files(tmp_path / "b", NEW_FILES)
    assert read_files(tmp_path / "b") == NEW_FILES


def test_manifest_of_0_3_0_is_read_and_cannot_name_outside_files(tmp_path):
    (directory := tmp_path / "out/pictures").mkdir(parents=True)
    for path in (tmp_path / "outside", directory / "1.jpg"):
        path.write_bytes(b"old")
    names = ["pictures", "pictures/1.jpg", "pictures/../../outside"]
    lines = [*map(json.dumps, names), '{"name": "trunc']
    (tmp_path / "out" / MANIFEST_FILE).write_text("\n".join(lines))
    commit_files(tmp_path / "out", NEW_FILES)
    assert read_files(tmp_path / "out") == NEW_FILES and (tmp_path / "outside").exists()


@pytest.mark.parametrize("new_files", [NEW_FILES, {"model.bin": b"new weights"}])
def test_failed_rename_rolls_back_the_commit(tmp_path, monkeypatch, new_files):
    commit_files(tmp_path, OLD_FILES)
    replace = os.replace
    for failing_index in itertools.count():
        call_indices = itertools.count()

        def replace_or_fail(source, destination, indices=call_indices, index=failing_index):
            if next(indices) == index and Path(destination).name != MANIFEST_FILE:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(source, destination)

        monkeypatch.setattr(os, "replace", replace_or_fail)
        try:
            commit_files(tmp_path, new_files)
            break
        except OutputError:
            assert read_files(tmp_path) == OLD_FILES
    assert failing_index > len(OLD_FILES) and read_files(tmp_path) == new_files


@pytest.mark.parametrize("is_single_file", [False, True])
def test_kill_at_any_rename_never_mixes_files_and_is_recovered(
    tmp_path, monkeypatch, is_single_file
):
    old_files, new_files = (
        {"model.bin": files["model.bin"]} if is_single_file else files
        for files in (OLD_FILES, NEW_FILES)
    )
    commit_files(directory := tmp_path / "out", old_files)
    replace, snapshots = os.replace, []

    def replace_and_copy(source, destination):
        replace(source, destination)
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        commit_files(directory, new_files)
    assert len(snapshots) >= 3
    for snapshot in snapshots:
        items = read_files(snapshot).items()
        assert items <= old_files.items() or items <= new_files.items()
        assert items or not is_single_file
        with OutputDirectory(snapshot, "export", NAMES).lock():
            assert read_files(snapshot) in (old_files, new_files)
        assert not (snapshot / STAGING_DIRECTORY).exists()


def test_full_disk_raises_and_leaves_no_directory(tmp_path):
    output_directory = OutputDirectory(tmp_path / "out", "export", NAMES)
    with pytest.raises(OutputError, match="disk is full"), output_directory.replace_outputs():
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not output_directory.path.exists()


def test_read_only_cache_raises_output_error(tmp_path, monkeypatch):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setenv("DETECTORS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "mkdir", raise_read_only)
    with pytest.raises(OutputError, match="DETECTORS_CACHE"):
        demo_dataset()

"""Secrets in URLs and control characters in names reach neither the terminal nor a file."""

import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.cli.arguments import to_hydra_arguments
from detectors.datasets import read_dataset
from detectors.errors import DataError
from detectors.sanitizing import redact_url
from detectors.visualization.console import print_class_counts
from tests.datasets.helpers import make_yolo_files, write_files
from tests.helpers import run_cli

TITLE_SEQUENCE = "\x1b]0;title\x07"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:pw@cam:554/a", "rtsp://cam:554/a"),
        ("rtsp://admin:p@s/s#1@cam/a", "rtsp://cam/a"),
        ("rtsp://me@home:p/w@cam/a", "rtsp://cam/a"),
        ("https://token@site/a.pt", "https://site/a.pt"),
        ("http://cam:80/v?user=me&pwd=x@y&rate=1", "http://cam:80/v?user=***&pwd=***&rate=1"),
        (
            "https://site/a?X-Amz-Credential=k&code=1",
            "https://site/a?X-Amz-Credential=***&code=***",
        ),
        ("https://site/a?c2VjcmV0==", "https://site/a?***"),
        ("https://site/a#access=k", "https://site/a#access=***"),
        ("rtsp://cam/user=me_password=x_channel=1", "rtsp://cam/user=me_password=***"),
        ("https://site/@me/a.mp4", "https://site/@me/a.mp4"),
    ],
)
def test_redact_url(url, expected):
    assert redact_url(url) == expected == redact_url(expected)


@given(st.text("Z@:/#?&% ", min_size=1), st.text("Z@:/#?=;% ", min_size=1))
def test_no_part_of_a_password_or_query_value_remains(password, value):
    assert "Z" not in redact_url(f"https://user:{password}@host:8443/a.pt?id={value}")


def test_urls_that_differ_only_in_redacted_parts_stay_distinct_in_a_sweep(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    urls = [f"https://host/a.pt?id={index}" for index in range(2)]
    arguments = " ".join(to_hydra_arguments("evaluate", ["-m", f"weights={','.join(urls)}"]))
    assert [os.environ[name] for name in re.findall(r"oc\.env:(\w+)", arguments)] == urls


def test_an_error_message_is_sanitized():
    error = DataError(f"{TITLE_SEQUENCE}.png and https://me:pw@host/a\nsecond line")
    assert str(error) == "\\x1b]0;title\\x07.png and https://host/a\nsecond line"


def test_a_table_escapes_control_characters(capsys):
    print_class_counts({"train": {"\x1b[2J\x9b": 1}})
    assert r"\x1b[2J\x9b" in capsys.readouterr().out


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids control characters in file names")
def test_convert_escapes_control_characters_in_the_terminal_and_in_xml(tmp_path, capsys):
    files = make_yolo_files("a") | {f"{TITLE_SEQUENCE}.png": None}
    root = write_files(tmp_path / "data", files)
    run_cli("convert", "to=voc", dataset__root=root, output=tmp_path / "converted")
    assert "\x1b" not in capsys.readouterr().out
    converted = read_dataset(tmp_path / "converted")
    assert len(converted.splits["train"]) == 2

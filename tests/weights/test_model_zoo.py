"""Weights by URL and `weights=coco`, against a local HTTP server."""

import base64
import hashlib
import io
import shutil
import threading
import time
import traceback
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from detectors import Detector
from detectors.errors import WeightsError
from detectors.weights import download, load_weights
from detectors.weights.download import download_cached, resolve_local_path
from detectors.weights.model_zoo import get_coco_weights
from tests.helpers import read_json, run_cli


@pytest.fixture
def server(tmp_path, monkeypatch):
    requests, directory = [], tmp_path / "served"
    authorizations = []
    directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            requests.append(self.path)
            is_first_request = requests.count(self.path) == 1
            authorizations.append(self.headers["Authorization"])
            if target := self.path.partition("?redirect=")[2]:
                self.send_response(302)
                self.send_header("Location", target)
                self.end_headers()
            elif "unsized" in self.path:  # no Content-Length, and the first response is truncated
                self.send_response(200)
                self.end_headers()
                self.wfile.write(
                    (directory / self.path[1:]).read_bytes()[: 40 if is_first_request else None]
                )
            elif is_first_request and "busy" in self.path:
                self.send_error(503)
            elif is_first_request and "silent" in self.path:
                time.sleep(download.DOWNLOAD_TIMEOUT_SECONDS * 2)
            else:
                super().do_GET()

        def copyfile(self, source, target):
            target.write(source.read(10 if "cut" in self.path else -1))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{http.server_port}"
        monkeypatch.setenv("DETECTORS_MIRROR", url)
        monkeypatch.setenv("DETECTORS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0, 0))
        yield SimpleNamespace(
            directory=directory, url=url, requests=requests, authorizations=authorizations
        )
        http.shutdown()


def test_coco_weights_are_fetched_once_and_their_license_is_shown(
    server, test_data_directory, shapes_directory, tmp_path, capsys
):
    shutil.copy(test_data_directory / "weights/yolov5n.pt", server.directory)
    overrides = {
        "dataset__root": shapes_directory,
        "trainer__max_epochs": 1,
        "output": tmp_path / "run",
    }
    run_cli("train", "model=yolov5", "weights=coco", "freeze=backbone", **overrides)
    printed = capsys.readouterr()
    assert (
        "AGPL-3.0" in printed.out and "Classes with reinitialized outputs: ellipse" in printed.out
    )
    assert "yolov5n.pt" in printed.err  # the progress bar

    before, after = (
        load_weights(x).network
        for x in (server.directory / "yolov5n.pt", tmp_path / "run/last.ckpt")
    )
    frozen = before.backbone.state_dict()
    assert all(x.equal(frozen[key]) for key, x in after.backbone.state_dict().items())
    assert not next(after.neck.parameters()).equal(next(before.neck.parameters()))

    image_path = min((test_data_directory / "data/coco_val80/val2017").iterdir())
    run_cli("predict", "model=yolov5", "weights=coco", source=image_path, output=tmp_path / "found")
    assert read_json(tmp_path / "found/detections.jsonl")["detections"]
    assert len(Detector.load(f"{server.url}/yolov5n.pt").class_names) == 80
    assert server.requests == ["/yolov5n.pt"]


def test_yolox_coco_weights_are_fetched_under_their_published_name(
    server, test_data_directory, tmp_path, capsys
):
    assert get_coco_weights("yolox", "nano").url == (
        "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.pth"
    )
    shutil.copy(test_data_directory / "weights/yolox_nano.pth", server.directory)
    image_path = min((test_data_directory / "data/coco_val80/val2017").iterdir())
    run_cli("predict", "model=yolox", "weights=coco", source=image_path, output=tmp_path / "out")
    printed = capsys.readouterr().out
    assert "Apache-2.0" in printed and "person" in printed
    assert server.requests == ["/yolox_nano.pth"]


def test_darknets_coco_weights_come_with_their_cfg_and_names(
    server, test_data_directory, shapes_directory, tmp_path
):
    shutil.copy(test_data_directory / "darknet/yolov3-tiny.cfg", server.directory)
    (server.directory / "coco.names").write_text("\n".join(f"class {n}" for n in range(80)))
    with (server.directory / "yolov3-tiny.weights").open("wb") as file:
        np.array([0, 2, 0, 0, 0], "<i4").tofile(file)
        np.full(8_858_734, 1e-3, "<f4").tofile(file)
    overrides = {
        "dataset__root": shapes_directory,
        "trainer__max_epochs": 1,
        "output": tmp_path / "run",
    }
    run_cli("train", "model=yolov3", "weights=coco", **overrides)
    assert sorted(server.requests) == ["/coco.names", "/yolov3-tiny.cfg", "/yolov3-tiny.weights"]

    # The weights were trained with the mask 1,2,3, unlike the current cfg. An explicit cfg is kept.
    published, explicit_cfg = (
        get_coco_weights("yolov3", "tiny"),
        test_data_directory / "darknet/yolov3-tiny.cfg",
    )
    anchors = load_weights(**published.fetch()).network.anchors.tolist()
    assert anchors == [[[23, 27], [37, 58], [81, 82]], [[81, 82], [135, 169], [344, 319]]]
    anchors = load_weights(**published.fetch(cfg=explicit_cfg)).network.anchors.tolist()
    assert anchors[0] == [[10, 14], [23, 27], [37, 58]]


def test_mirror_directory_with_another_checksum_only_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DETECTORS_MIRROR", str(tmp_path))
    with pytest.raises(WeightsError, match=r"yolov5s\.pt does not exist; copy it from https"):
        get_coco_weights("yolov5", "s").fetch()
    (tmp_path / "yolov5s.pt").write_bytes(b"my own")
    monkeypatch.setattr(download.logger, "handlers", [caplog.handler])
    assert get_coco_weights("yolov5", "s").fetch()["weights"] == tmp_path / "yolov5s.pt"
    assert "does not have the published SHA-256" in caplog.text


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("train", ["model=ssd"], "for ssd resnet18. Available values.* ssd vgg16; .*yolov5 n, s"),
        ("train", ["model=rcnn"], "no COCO weights are published for rcnn"),
        ("export", [], "weights=coco requires model="),
    ],
)
def test_model_without_coco_weights_is_rejected(server, name, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_cli(name, "weights=coco", *arguments)
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cut.pt", "ended early"),
        ("empty.pt", "ended early"),
        ("page.html", "web page"),
        ("disguised.pt", "web page"),
        ("gone.pt", "404"),
    ],
)
def test_a_failed_download_is_not_cached(server, tmp_path, name, reason):
    for served in ("cut.pt", "page.html"):
        (server.directory / served).write_bytes(bytes(100))
    (server.directory / "empty.pt").touch()
    (server.directory / "disguised.pt").write_text("\n<!DOCTYPE html>\n<title>Moved</title>")
    with pytest.raises(WeightsError, match=f"{name} could not be downloaded.*{reason}") as raised:
        resolve_local_path(f"{server.url}/{name}?token=secret")
    assert "secret" not in str(raised.value)
    assert not [x for x in (tmp_path / "cache").rglob("*") if x.is_file() and x.name != ".lock"]


@pytest.mark.parametrize(
    ("names", "expected_requests"),
    [
        (["gone", "page", "good"], ["gone", "page", "good"]),
        (["wrong", "good"], ["wrong", "good"]),
        (["gone", "busy"], ["gone", "busy", "busy"]),
        (["silent"], ["silent", "silent"]),
    ],
)
def test_urls_are_tried_in_order_and_transient_errors_are_retried(
    server, monkeypatch, names, expected_requests
):
    content = bytes(range(256)) * 20
    for name in ("good", "busy", "silent"):
        (server.directory / name).write_bytes(content)
    (server.directory / "wrong").write_bytes(content[::-1])
    (server.directory / "page").write_text("<html>")
    if "silent" in names:
        monkeypatch.setattr(download, "DOWNLOAD_TIMEOUT_SECONDS", 1)
    urls = [f"{server.url}/{name}" for name in names]
    assert download_cached(urls, hashlib.sha256(content).hexdigest()).read_bytes() == content
    assert server.requests == [f"/{name}" for name in expected_requests]


@pytest.mark.parametrize(
    ("password", "expected"), [("s3cret", "s3cret"), ("a%40b", "a@b"), ("p@s/s#1?", "p@s/s#1?")]
)
def test_user_info_authenticates_and_is_never_shown(server, password, expected):
    (server.directory / "a.pt").write_bytes(b"data")
    base_url = server.url.replace("://", f"://user:{password}@")
    path = resolve_local_path(f"{base_url}/a.pt")
    assert path.name == "a.pt" and path.read_bytes() == b"data"
    assert server.authorizations == [
        f"Basic {base64.b64encode(f'user:{expected}'.encode()).decode()}"
    ]
    for url in (f"{base_url}/gone.pt?id=hidden", base_url.replace("http", "ftp")):
        with pytest.raises(WeightsError) as raised:
            resolve_local_path(url)
        text = "".join(traceback.format_exception(raised.value))
        assert password not in text and "hidden" not in text


def test_a_redirect_keeps_the_password_within_its_origin(server):
    (server.directory / "a.pt").write_bytes(b"data")
    base_url = server.url.replace("://", "://user:s3cret@")
    for target in (server.url, server.url.replace("127.0.0.1", "localhost")):
        assert resolve_local_path(f"{base_url}/b.pt?redirect={target}/a.pt").read_bytes() == b"data"
    assert [bool(header) for header in server.authorizations] == [True, True, True, False]


def test_a_truncated_archive_without_a_content_length_is_downloaded_again(server):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", bytes(100))
    (server.directory / "unsized.pt").write_bytes(content.getvalue())
    for _ in range(2):
        assert resolve_local_path(f"{server.url}/unsized.pt").read_bytes() == content.getvalue()
    assert len(server.requests) == 2


def test_a_download_that_cannot_be_verified_is_not_reused(server):
    (server.directory / "unsized.onnx").write_bytes(bytes(100))
    sizes = [resolve_local_path(f"{server.url}/unsized.onnx").stat().st_size for _ in range(2)]
    assert sizes == [40, 100]


def test_checksum_mismatch_is_rejected(server):
    (server.directory / "a.pt").write_bytes(b"changed")
    for _ in range(2):  # so it was not cached
        with pytest.raises(WeightsError, match="SHA-256 is not the published one"):
            download_cached([f"{server.url}/a.pt"], "b556d3b4")

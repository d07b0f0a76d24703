import io
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import httpx
import pytest
import uvicorn
from PIL import Image

from detectors.cli import commands
from detectors.inference.stream import StreamConfig
from detectors.serving import app as app_module
from detectors.serving.batching import RequestBatcher
from tests.helpers import run_cli
from tests.video_helpers import draw_squares, make_square_detector

DIM_BLUE = 30, 30, 120  # has a score of 0.47
SCENE = draw_squares(("red", 16, 8), (DIM_BLUE, 64, 32))


def encode_image(pixels=SCENE, format="PNG", **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.fixture
def start_server(square_detector):
    """Return a function that serves a detector on loopback, and returns a client for it."""
    with ExitStack() as stack:

        def start(detector=square_detector, **options):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(detector.build_app(**options), log_config=None))
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=200))

        yield start


def test_concurrent_requests_get_the_records_of_predict(start_server, square_detector):
    client = start_server(confidence={"blue": 0.6}, classes=["red", "blue"])

    def check_request(index):
        squares = ("red", index, 8), (DIM_BLUE, 64, 32), ("green", 90, 8)
        content = encode_image(
            draw_squares(*squares, width=110 + index), ["PNG", "JPEG"][index % 2]
        )
        query = {"confidence": 0.3} if index % 3 else {}
        body = {"files": {"file": content}} if index % 4 else {"content": content}
        options = {"confidence": {"blue": 0.6}, "classes": ["red", "blue"]} | query
        record = client.post("/predict", params=query, **body).json()
        assert record == square_detector.predict(content, **options)[0].to_json()
        return len(record["detections"])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(check_request, range(24))) == [1, 2, 2] * 8
    assert client.get("/health").json() == {"status": "ok"}
    metadata = client.get("/metadata").json()
    assert (metadata["classes"], metadata["input_size"]) == (["red", "green", "blue"], [128, 128])


def test_waiting_requests_are_batched_and_survive_a_failed_batch(square_detector):
    predictor, batch_sizes = square_detector.build_predictor(batch_size=4), []
    has_started, may_continue = threading.Event(), threading.Event()

    def detect(images, config):
        batch_sizes.append(len(images))
        if not has_started.is_set():
            has_started.set()
            may_continue.wait()
            raise MemoryError
        return predictor.detect(images, config)

    batcher = RequestBatcher(replace(predictor, detect=detect, is_thread_safe=False))
    failing = batcher.submit(SCENE, StreamConfig())
    has_started.wait()
    futures = [batcher.submit(SCENE, StreamConfig(confidence=x)) for x in [0.25] * 6 + [0.5]]
    may_continue.set()
    batcher.close()
    assert isinstance(failing.exception(), MemoryError) and batch_sizes == [1, 4, 2, 1]
    assert [len(future.result()) for future in futures] == [2] * 6 + [1]


def test_invalid_requests_get_client_errors(start_server, tmp_path):
    client, content = start_server(max_body_mb=0.01, max_megapixels=0.01), encode_image()
    (path := tmp_path / "scene.png").write_bytes(content)
    animation = encode_image(format="GIF", save_all=True, append_images=[Image.new("P", (128, 64))])
    multipart = {"content-type": "multipart/form-data; boundary=x"}
    for status, message, request in [
        (400, "not an image", {"content": b""}),
        (400, "not an image", {"content": str(path)}),
        (400, "not an image", {"json": {"url": str(client.base_url)}}),
        (400, "cannot be decoded", {"content": content[: len(content) // 2]}),
        (400, "several frames", {"content": animation}),
        (400, "field 'file'", {"files": {"image": content}}),
        (400, "", {"files": [("file", content)] * 2}),
        (400, "", {"content": content, "headers": multipart}),
        (400, "only query parameter", {"content": content, "params": {"source": str(path)}}),
        (422, "confidence", {"content": content, "params": {"confidence": str(path)}}),
        (422, "confidence", {"content": content, "params": {"confidence": "nan"}}),
        (422, "confidence", {"content": content, "params": {"confidence": 1.5}}),
        (413, "max_body_mb=0.01", {"content": bytes(10_001)}),
        (413, "max_body_mb=0.01", {"content": iter([bytes(6000)] * 2)}),
        (413, "200 x 64 pixels", {"content": encode_image(draw_squares(width=200))}),
    ]:
        response = client.post("/predict", **request)
        assert response.status_code == status and message in response.text, request
    assert client.post("/predict", content=content).status_code == 200


def start_upload(port, content):
    """Return a connection on which the server waits for a request body of the size of `content`."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=200)
    headers = f"Host: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(content)}"
    connection.sendall(f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    assert connection.recv(4096).startswith(b"HTTP/1.1 100")
    return connection


def test_full_queue_gives_503_and_stalled_upload_times_out(start_server, monkeypatch):
    client, content = start_server(queue_size=1), encode_image()
    with start_upload(client.base_url.port, content) as connection:
        response = client.post("/predict", content=content)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert client.get("/health").is_success
        connection.sendall(content)
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    monkeypatch.setattr(app_module, "BODY_TIMEOUT_SECONDS", 0.05)
    with start_upload(client.base_url.port, content) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_command_listens_on_loopback_and_finishes_requests_on_sigterm(test_data_directory):
    weights, content = test_data_directory / "weights/yolov5n.pt", encode_image()
    command = ["-m", "detectors", "serve", f"weights={weights}", "image_size=64", "port=0"]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(x for x in process.stdout if "Serving" in x)
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", line)[1])
            with start_upload(port, content) as connection:
                process.send_signal(signal.SIGTERM)
                with pytest.raises(ConnectionError):
                    for _ in range(10_000):
                        socket.create_connection(("127.0.0.1", port)).close()
                        time.sleep(0.02)
                connection.sendall(content)
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")
            assert process.wait(200) == 0
        finally:
            process.kill()


def test_command_reports_a_port_in_use(square_detector, monkeypatch):
    monkeypatch.setattr(commands, "build_detector", lambda _: square_detector)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SystemExit, match=f"cannot listen on host=127.0.0.1 port={port}"):
            run_cli("serve", port=port)


def test_page_draws_a_dropped_image_and_follows_the_slider(start_server, browser_page):
    markup, page, urls = "</script><b>red", browser_page, []
    base_url = str(start_server(make_square_detector([markup, "green", "blue"])).base_url)
    page.on("request", lambda request: urls.append(request.url))
    page.goto(base_url)
    transfer = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
            return transfer;
        }""",
        list(encode_image()),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    page.locator(".box").first.wait_for()
    assert page.locator(".box").all_inner_texts() == ["blue 0.47", f"{markup} 0.90"]
    image, box = (page.locator(x).first.bounding_box() for x in ("#view img", ".box"))
    actual = [box["x"] - image["x"], box["y"] - image["y"], box["width"], box["height"]]
    assert [round(128 * x / image["width"]) for x in actual] == [64, 32, 12, 12]
    assert page.locator("#view img").evaluate("x => x.decode().then(() => x.naturalWidth)") == 128

    page.locator("#confidence").fill("0.5")
    assert page.inner_text("#status") == f"1 {markup}" and page.locator(".box").count() == 1
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    page.get_by_text("Error: the image is not an image").wait_for()
    assert all(url.removeprefix("blob:").startswith(base_url) for url in urls)

"""The routes of the server. Images come only from request bodies, never from paths or URLs."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from detectors import __version__
from detectors.errors import ConfigError, DataError, validate_int
from detectors.inference.predictor import Predictor
from detectors.inference.stream import StreamConfig
from detectors.inference.thresholds import resolve_class_thresholds
from detectors.io.image import read_image, read_image_header
from detectors.io.multiframe import count_pages
from detectors.preprocessing import Pixels, ValueRange
from detectors.serving.batching import RequestBatcher
from detectors.serving.settings import ServerLimits
from detectors.system import get_cpu_count
from detectors.visualization.console import console
from detectors.visualization.html import render_html

BODY_TIMEOUT_SECONDS = 60  # a stalled upload would otherwise hold its queue slot forever
SHUTDOWN_TIMEOUT_SECONDS = 30


def build_app(
    predictor: Predictor, model_name: str, config: StreamConfig, limits: ServerLimits
) -> FastAPI:
    """Return the ASGI application that serves `predictor` with the defaults in `config`."""
    if config.track or config.limit or config.every != 1:
        raise ConfigError("track, every and limit do not apply to a server's single images")
    class_names, preprocessing = list(predictor.class_names), predictor.preprocessing
    by_label = resolve_class_thresholds(config.confidence, config.classes, class_names)
    config = replace(config, confidence=dict(zip(class_names, by_label, strict=True)))
    batcher, decoder = RequestBatcher(predictor), ThreadPoolExecutor(get_cpu_count())
    queue_slots = asyncio.Semaphore(limits.queue_size)
    decoded_slots = asyncio.Semaphore(2 * predictor.batch_size)  # bounds the pixels in memory
    metadata = {
        "model": model_name,
        "version": __version__,
        "classes": class_names,
        "input_size": list(preprocessing.size),
        "confidence": config.confidence,
    }
    page = render_html("serve.html", class_names, **metadata)

    @asynccontextmanager
    async def manage_workers(_: FastAPI) -> AsyncIterator[None]:
        yield
        decoder.shutdown()
        batcher.close()

    # The generated API pages load scripts from a CDN, and telemetry would follow OTEL_* variables.
    app = FastAPI(lifespan=manage_workers, openapi_url=None, telemetry={"auto_configure": False})

    @app.get("/")
    async def get_page() -> HTMLResponse:
        return HTMLResponse(page)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metadata")
    async def get_metadata() -> dict[str, Any]:
        return metadata

    @app.post("/predict")
    async def predict_image(
        request: Request, confidence: Annotated[float | None, Query(ge=0, le=1)] = None
    ) -> JSONResponse:
        if unknown_keys := sorted(request.query_params.keys() - {"confidence"}):
            raise HTTPException(400, f"the only query parameter is confidence; got {unknown_keys}")
        if queue_slots.locked():
            message = f"the queue is full (queue_size={limits.queue_size}); retry later"
            raise HTTPException(503, message, {"Retry-After": "1"})
        request_config = config if confidence is None else replace(config, confidence=confidence)
        async with queue_slots:
            content = await _read_upload(request, limits)
            async with decoded_slots:
                decoding = decoder.submit(_decode, content, limits, preprocessing.value_range)
                pixels = await asyncio.wrap_future(decoding)
                result = await asyncio.wrap_future(batcher.submit(pixels, request_config))
        return JSONResponse(result.to_json())

    return app


async def _read_upload(request: Request, limits: ServerLimits) -> bytes:
    """Return the body of `request`, or its multipart field `file`."""
    received_size = 0

    def check_size(size: int) -> None:
        if size > limits.max_body_mb * 1e6:
            raise HTTPException(413, f"the body exceeds max_body_mb={limits.max_body_mb:g}")

    async def receive_message() -> Message:
        nonlocal received_size
        message = await request.receive()
        check_size(received_size := received_size + len(message.get("body", b"")))
        return message

    check_size(int(request.headers.get("content-length", 0)))
    limited_request = Request(request.scope, receive_message)
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            if not request.headers.get("content-type", "").lower().startswith("multipart/"):
                return await limited_request.body()
            async with limited_request.form(max_files=1, max_fields=0) as form:
                if not isinstance(file := form.get("file"), UploadFile):
                    raise HTTPException(400, f"expected the file field 'file'; got {list(form)}")
                return await file.read()
    except TimeoutError:
        raise HTTPException(408, f"the upload took over {BODY_TIMEOUT_SECONDS} seconds") from None
    except (ClientDisconnect, ValueError) as error:  # the multipart parser raises ValueError
        raise HTTPException(400, f"the body is incomplete or malformed: {error}") from None


def _decode(content: bytes, limits: ServerLimits, value_range: ValueRange | None) -> Pixels:
    """Decode one still image, after checking its size in the header."""
    try:
        height, width = read_image_header(content).size
        if height * width > limits.max_megapixels * 1e6:
            limit = f"max_megapixels={limits.max_megapixels:g}"
            raise HTTPException(413, f"the image has {width} x {height} pixels, over {limit}")
        if count_pages(content) > 1:
            raise HTTPException(400, "the image has several frames; send one per request")
        return read_image(content, value_range=value_range)
    except DataError as error:
        raise HTTPException(400, str(error)) from None


def run_server(app: FastAPI, host: str, port: int) -> None:
    """Serve `app` until SIGINT or SIGTERM, then answer the open requests and return."""
    validate_int("port", port, 0)
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on host={host} port={port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS)
    )
    # After the shutdown, uvicorn repeats the signal, whose default would be a failure status.
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, server.handle_exit)
    address = f"[{host}]" if is_ipv6 else host
    console.print(f"Serving on http://{address}:{listener.getsockname()[1]}; stop with Ctrl-C")
    server.run([listener])

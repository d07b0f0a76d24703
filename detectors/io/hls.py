"""Download HLS over HTTPS for FFmpeg, whose HLS demuxer does not pass `ca_file` on to segments."""

import base64
import io
import re
import ssl
import sys
import urllib.request
from collections.abc import Callable, Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from detectors.errors import DataError
from detectors.sanitizing import redact_url

FFMPEG_CA_FILE = Path("/etc/pki/tls/cert.pem")  # the only one that PyAV's Linux wheels read
PLAYLIST_URI_PATTERN = re.compile(rb'^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+', re.MULTILINE)
OpenFn = Callable[[str, int, Mapping[str, str]], io.BytesIO]  # PyAV's `io_open`


def needs_python_download(url: str) -> bool:
    """Return whether `url` is an HLS playlist for whose segments FFmpeg has no certificates."""
    is_playlist = bool(re.match(r"https://[^?#]*\.m3u8?($|[?#])", url, re.IGNORECASE))
    return is_playlist and sys.platform == "linux" and not FFMPEG_CA_FILE.exists()


def build_downloader(timeout: float) -> OpenFn:
    """Return a function that downloads a playlist or segment, trusting Python's certificates."""
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=ssl.create_default_context())
    )

    def download(url: str, flags: int, options: Mapping[str, str]) -> io.BytesIO:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):  # such as crypto+https
            raise DataError(
                f"an HLS segment has the scheme {parts.scheme!r}; expected http or https. "
                f"Encrypted segments need a CA bundle at {FFMPEG_CA_FILE}"
            )
        credentials, _, address = parts.netloc.rpartition("@")
        request = urllib.request.Request(parts._replace(netloc=address).geturl())
        if credentials:
            token = base64.b64encode(unquote(credentials).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        byte_range = slice(None)
        if "end_offset" in options:
            byte_range = slice(int(options["offset"]), int(options["end_offset"]))
            request.add_header("Range", f"bytes={byte_range.start}-{byte_range.stop - 1}")
        try:
            with opener.open(request, timeout=timeout) as response:
                content = response.read()
        except (OSError, HTTPException) as error:
            raise DataError(f"{redact_url(url)} cannot be opened: {error}") from None
        if content.startswith(b"#EXTM3U") and response.url != request.full_url:
            # FFmpeg does not see the redirect, so its relative URIs would have the wrong base.
            base_url = response.url.encode()
            content = PLAYLIST_URI_PATTERN.sub(lambda uri: urljoin(base_url, uri[0]), content)
        return io.BytesIO(content if response.status == 206 else content[byte_range])

    return download

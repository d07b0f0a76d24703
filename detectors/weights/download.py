"""Download files by URL, once, into the cache directory."""

import hashlib
import logging
import os
import re
import shutil
import string
import time
import zipfile
from collections.abc import Sequence
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import (
    HTTPBasicAuthHandler,
    HTTPPasswordMgrWithPriorAuth,
    Request,
    build_opener,
)

from filelock import FileLock
from rich.console import Console
from rich.progress import wrap_file

from detectors.errors import WeightsError
from detectors.files import get_cache_directory, write_atomically
from detectors.sanitizing import redact_url, split_user_info

logger = logging.getLogger(__name__)
DOWNLOAD_TIMEOUT_SECONDS = 30  # without receiving a byte
RETRY_DELAYS_SECONDS = 0, 1, 3  # before each attempt at all URLs
HTTP_HEADERS = {"User-Agent": "classic-detectors"}  # some hosts reject urllib's default
HTML_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body)", re.IGNORECASE)
ZIP_SIGNATURE = b"PK\x03\x04"
UNVERIFIED_MARKER = ".unverified"  # beside a file that may be truncated, and so is not reused


def resolve_local_path(name: str | Path) -> Path:
    """Return `name` as a path. An http(s) URL is downloaded, and gives its cached copy."""
    if isinstance(name, str) and name.lower().startswith(("http://", "https://")):
        return download_cached([name])
    if isinstance(name, str) and re.match(r"[\w+.-]{2,}://", name):
        raise WeightsError(f"expected a path or an http(s) URL; got {redact_url(name)}")
    return Path(name).expanduser()


def fetch_model_zoo_file(urls: Sequence[str], sha256: str = "") -> Path:
    """Fetch a file with `download_cached`, or from the URL or directory in `DETECTORS_MIRROR`.

    The user chose the mirror, so a checksum mismatch there is only a warning.
    """
    if not (mirror := os.environ.get("DETECTORS_MIRROR")):
        return download_cached(urls, sha256)
    path = resolve_local_path(f"{mirror.rstrip('/')}/{_get_url_file_name(urls[0])}")
    if not path.is_file():
        raise WeightsError(f"DETECTORS_MIRROR: {path} does not exist; copy it from {urls[0]}")
    if not has_checksum(path, sha256):
        logger.warning("%s from DETECTORS_MIRROR does not have the published SHA-256.", path.name)
    return path


def download_cached(urls: Sequence[str], sha256: str = "") -> Path:
    """Return the cached copy of a file, after downloading it if necessary.

    Args:
        urls: alternative locations, tried in order. The first is the cache key.
        sha256: a prefix of the expected hexadecimal digest; empty to skip the check.
    """
    key = hashlib.sha256(urls[0].encode()).hexdigest()[:16]
    path = get_cache_directory() / "weights" / key / _get_url_file_name(urls[0])
    if not _is_cached(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(
                path.with_name(".lock")
            ):  # the processes of one run download concurrently
                if not _is_cached(path):
                    _download_with_retries(urls, path, sha256)
        except OSError as error:
            raise WeightsError(
                f"{path.parent} cannot be written ({error.strerror}); set DETECTORS_CACHE to "
                "another directory"
            ) from error
    return path


def has_checksum(path: Path, sha256: str) -> bool:
    """Return whether the hexadecimal SHA-256 of `path` starts with `sha256`."""
    with path.open("rb") as file:
        return not sha256 or hashlib.file_digest(file, "sha256").hexdigest().startswith(sha256)


def _is_cached(path: Path) -> bool:
    return path.is_file() and not path.with_name(UNVERIFIED_MARKER).exists()


def _strip_url_query(url: str) -> str:
    return re.split("[?#]", redact_url(url))[0]


def _get_url_file_name(url: str) -> str:
    name = _strip_url_query(url).rpartition("/")[2]
    return re.sub(r"[^\w.-]", "_", name).lstrip(".")[-100:] or "file"


def _download_with_retries(urls: Sequence[str], path: Path, sha256: str) -> None:
    failures: dict[str, Exception] = {}
    for delay in RETRY_DELAYS_SECONDS:
        if pending_urls := [x for x in urls if x not in failures or _is_retryable(failures[x])]:
            time.sleep(delay)
        for url in pending_urls:
            try:
                return _download_url(url, path, sha256)
            except (OSError, HTTPException, ValueError) as error:
                failures[url] = error
    reasons = (
        f"{_strip_url_query(x)} could not be downloaded ({error})" for x, error in failures.items()
    )
    raise WeightsError(f"{'; '.join(reasons)}; retry, or download it manually and pass its path")


def _is_retryable(error: Exception) -> bool:
    """Return whether `error` is transient: a connection failure or an overloaded server."""
    if isinstance(error, HTTPError):
        return error.code >= 500 or error.code in (408, 429)
    return not isinstance(error, ValueError)


def _open_url(url: str) -> HTTPResponse:
    """Request `url`. Its user info becomes basic authentication, sent to its own origin only."""
    user_info, public_url = split_user_info(url)
    if re.match(r"[^/@]*:\d+/", user_info):  # a port, and an @ in the path
        user_info, public_url = "", url
    passwords = HTTPPasswordMgrWithPriorAuth()
    if user_info:
        parts = urlsplit(public_url)
        # Without the port, a redirect from https to http would also get the password.
        port = "" if parts.port else {"http": ":80", "https": ":443"}[parts.scheme]
        user, _, password = map(unquote, user_info.partition(":"))
        passwords.add_password(None, parts.netloc + port, user, password, is_authenticated=True)
    # http.client rejects a space with an error that quotes the query.
    request = Request(quote(public_url, safe=string.punctuation), headers=HTTP_HEADERS)
    return build_opener(HTTPBasicAuthHandler(passwords)).open(
        request, timeout=DOWNLOAD_TIMEOUT_SECONDS
    )


def _download_url(url: str, path: Path, sha256: str) -> None:
    """Download `url` to `path` atomically, rejecting HTML, truncation and a wrong checksum."""
    console, marker = Console(stderr=True), path.with_name(UNVERIFIED_MARKER)
    with _open_url(url) as response, write_atomically(path) as temporary_path:
        size, prefix = response.length or 0, response.read(1024)
        if response.headers.get_content_type() == "text/html" or HTML_PATTERN.match(prefix):
            raise ValueError("the response is a web page")
        progress = wrap_file(
            response, size - len(prefix), description=path.name, console=console, disable=not size
        )
        with progress as source, temporary_path.open("wb") as file:
            file.write(prefix)
            shutil.copyfileobj(source, file)
        is_zip = prefix.startswith(ZIP_SIGNATURE)
        if temporary_path.stat().st_size < max(size, 1) or (
            is_zip and not zipfile.is_zipfile(temporary_path)
        ):
            raise ConnectionError("the connection ended early")
        if not has_checksum(temporary_path, sha256):
            raise ValueError("its SHA-256 is not the published one")
        # Otherwise only the closed connection ends the body, and a truncated one looks complete.
        is_verified = size or response.chunked or sha256 or is_zip
        marker.touch()
    if is_verified:
        marker.unlink()


def resolve_existing_file(name: str | Path, parameter: str) -> Path:
    """Return the local file for the path or URL `name`; errors name `parameter`."""
    path = resolve_local_path(name)
    if path.is_dir():
        raise WeightsError(f"{parameter}: {path} is a directory; expected a file")
    if not path.is_file():
        raise WeightsError(f"{parameter}: {path} does not exist; check the path")
    return path

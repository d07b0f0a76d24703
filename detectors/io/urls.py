"""Recognize stream URLs."""

import re

SUPPORTED_SCHEMES = ("rtsp", "rtsps", "http", "https")
URL_SCHEME_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)


def get_url_scheme(source: object) -> str | None:
    """Return the lowercase scheme, such as "rtsp", or None if `source` is not a URL."""
    match = URL_SCHEME_PATTERN.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None

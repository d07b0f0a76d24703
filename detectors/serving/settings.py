"""The limits of the server."""

from dataclasses import dataclass

from detectors.errors import validate_int, validate_range
from detectors.io.image import MAX_PIXELS


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """What bounds the memory of the server.

    Attributes:
        max_body_mb: The size of a request body, in millions of bytes.
        max_megapixels: The size of an image, in millions of pixels.
        queue_size: The number of requests that are being uploaded, waiting or running.
    """

    max_body_mb: float = 32
    max_megapixels: float = 64
    queue_size: int = 64

    def __post_init__(self) -> None:
        validate_range("max_body_mb", self.max_body_mb, 0.001)
        validate_range("max_megapixels", self.max_megapixels, 0.001, MAX_PIXELS / 1e6)
        validate_int("queue_size", self.queue_size)

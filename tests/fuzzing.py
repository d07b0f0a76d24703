"""Corrupt files at random, and bound the time and memory that reading them takes."""

import random
import re
import time
from contextlib import contextmanager

import psutil

from detectors.errors import DetectorsError

FUZZ_TOKENS = [
    *(b"", b"0", b"-1", b"1e309", b"nan", b"inf", b"1e30", b"99999999999", b"9" * 400, b"0.5"),
    *(b"null", b"true", b"[]", b"{}", b'""', b"[[1]]", b'{"a":1}', b"\0", b"\xff", b"\n", b"'"),
    *("²".encode(), "٣".encode(), b"../..", b"x" * 5000, b"[" * 5000, b"&a", b"*a", b"<a/>"),
]
TOKEN_PATTERN = re.compile(rb'"[^"\n]*"|\[[^\[\]\n]*\]|[\w.]+')


def mutate_bytes(content, seed):
    """Truncate `content`, delete or repeat a span, or replace a byte or a token."""
    rng = random.Random(seed)
    start = rng.randrange(len(content))
    end = start + rng.randrange(1, 60)
    match rng.randrange(8):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + content[end:]
        case 2:
            return content[:end] + content[start:]
        case 3:
            return content[:start] + bytes([rng.randrange(256)]) + content[start + 1 :]
    start, end = rng.choice([match.span() for match in TOKEN_PATTERN.finditer(content)])
    return content[:start] + rng.choice(FUZZ_TOKENS) + content[end:]


@contextmanager
def assert_fails_cleanly(seconds=20, gigabytes=1):
    """Assert that the block raises only `DetectorsError`, within CPU time and memory limits."""
    process = psutil.Process()
    start_time, start_memory = time.process_time(), process.memory_info().rss
    try:
        yield
    except DetectorsError as error:
        assert str(error)
    assert time.process_time() - start_time < seconds
    assert process.memory_info().rss - start_memory < gigabytes * 1e9

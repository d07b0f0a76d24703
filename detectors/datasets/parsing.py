"""Read text, CSV and XML annotation files, with errors that name the file."""

import codecs
import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from detectors.errors import DataError
from detectors.files import read_bytes, read_text

FILE_PREFIX_BYTES = 1 << 16
MAX_STREAMED_BYTES = 8 << 30  # Open Images' training CSV has 2.3 GB
DELIMITER_PATTERN = rb'"?[,;\t|] ?"?'  # between two numbers, which may be quoted
ElementHandlers = dict[str, Callable[[Element], None]]


def read_file_prefix(path: str) -> bytes:
    """Return the start of a file for format detection: lower case, without UTF-16's NUL bytes."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(FILE_PREFIX_BYTES).replace(b"\0", b"").replace(b"\r", b"\n").lower()
    except OSError:
        return b""  # the file is later reported as unread, or raises when it is parsed


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Open a UTF-8 file for streaming, with read errors in the block raised as `DataError`."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_STREAMED_BYTES:
                raise DataError(
                    f"{path} has {size:,} bytes, over the limit of {MAX_STREAMED_BYTES:,}; split it"
                )
            yield file
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        with Path(path).open(encoding="utf-8", errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise DataError(f"{path}, line {line}: the text is not UTF-8; save it as UTF-8") from error


def read_lines(path: str, *, skip_comments: bool = True) -> list[tuple[int, str]]:
    """Return (line number, stripped line) for each line that is not blank or a `#` comment."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [
        (number, line) for number, line in lines if line and not (skip_comments and line[0] == "#")
    ]


def detect_delimiter(text: str) -> str:
    """Return the most frequent CSV delimiter outside quotes at the start of `text`."""
    return max(",;\t|", key=re.sub(r'"[^"]*("|$)', "", text[:FILE_PREFIX_BYTES]).count)


def iter_csv_rows(
    lines: Iterable[str], delimiter: str, path: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and stripped cells of each non-empty row. `path` is for errors."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from error


def read_delimited_rows(path: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row, without comments and trailing empty cells."""
    lines = ["" if x.lstrip().startswith("#") else x for x in read_text(path).splitlines()]
    for line_number, cells in iter_csv_rows(lines, detect_delimiter("".join(lines)), path):
        while not cells[-1]:
            cells.pop()
        yield line_number, cells


def read_xml(path: str, handlers: ElementHandlers | None = None) -> Element:
    """Parse the XML file at `path` in its declared encoding, rejecting entity declarations.

    An element whose tag is in `handlers` is passed to its handler, then cleared to save memory.
    """
    content = read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        try:
            return _parse_xml(content, path, handlers)
        except ValueError:  # expat leaves multi-byte encodings, such as GBK, to the caller
            encoding = content.split(b"encoding", 1)[1].replace(b"'", b'"').split(b'"')[1]
            return _parse_xml(content.decode(encoding.decode()), path, handlers)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise DataError(
            f"{path} is not valid XML: {error}. Fix the file and save it as UTF-8."
        ) from error


def _parse_xml(content: bytes | str, path: str, handlers: ElementHandlers | None) -> Element:
    def end_element(tag: str) -> None:
        element = builder.end(tag)
        if handlers and tag in handlers:
            handlers[tag](element)
            element.clear()

    def reject_entity(*_: object) -> None:
        raise DataError(f"{path} declares XML entities, which are not supported; inline their text")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = end_element if handlers else builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = reject_entity
    parser.Parse(content, True)
    return builder.close()

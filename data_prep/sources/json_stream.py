"""Walking a large JSON object a member at a time, so that only one is ever in memory.

This only finds where a value ends. simdjson parses and validates it.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

import simdjson

from fedpace.data_prep import limits

_CHUNK = 1 << 22
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SPACE = re.compile(rb"(?:\s|\xef\xbb\xbf)*+")
_SCALAR = re.compile(_STRING + rb'(?=.)|[^\s,\]}"]*+(?=[\s,\]}])', re.DOTALL)
_UP_TO_CLOSER = {
    b"{": re.compile(rb'(?:[^"{}]++|' + _STRING + rb")*+([{}])", re.DOTALL),
    b"[": re.compile(rb'(?:[^"\[\]]++|' + _STRING + rb")*+([\[\]])", re.DOTALL),
}


def plain(value: Any) -> Any:
    """Convert a value that simdjson parsed to Python's lists and dicts."""
    if isinstance(value, simdjson.Array):
        return value.as_list()
    return value.as_dict() if isinstance(value, simdjson.Object) else value


class JsonStream:
    """An incremental reader of one JSON object. It raises ValueError for invalid text."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._buffer = bytearray()
        self._bytes_read = 0
        self._parser = simdjson.Parser()

    def keys(self) -> Iterator[str]:
        """Yield the keys of the object that comes next. The caller must read each key's value."""
        self._expect(b"{")
        if self._peek() == b"}":
            self._expect(b"}")
            return
        while True:
            if self._peek() != b'"':
                self._expect(b'"')
            key = self.value()
            self._expect(b":")
            yield key
            if self._expect(b",", b"}") == b"}":
                return

    def value(self) -> Any:
        """Parse the next value. simdjson's views of it must be dropped before the next call."""
        opener = self._peek()
        if opener == b"{":
            # A user's record nearly always ends at the first brace, which is quick to find.
            while not (end := self._buffer.find(b"}") + 1):
                self._read_more()
            try:
                return self._parse(end)
            except (ValueError, RuntimeError):
                pass
        end = self._end_of_value(opener)
        try:
            return self._parse(end)
        except (ValueError, RuntimeError):
            # Python writes NaN, which is not JSON. Its own parser lets a later check name it.
            text = self._buffer[:end].decode()
            try:
                value = json.loads(text)
            except (json.JSONDecodeError, RecursionError) as error:
                raise self._invalid(getattr(error, "pos", 0)) from None
            del self._buffer[:end]
            return value

    def finish(self) -> None:
        """Check that nothing but white space follows the object."""
        if self._buffer.strip() or self._file.read(_CHUNK).strip():
            raise ValueError("more text follows the end of the JSON object")

    def _parse(self, end: int) -> Any:
        with memoryview(self._buffer) as view, view[:end] as text:
            value = self._parser.parse(text)
        del self._buffer[:end]
        return value

    def _end_of_value(self, opener: bytes) -> int:
        if opener not in _UP_TO_CLOSER:
            while not (scalar := _SCALAR.match(self._buffer)):
                self._read_more()
            return scalar.end()
        end, depth = 1, 1
        while depth:
            if found := _UP_TO_CLOSER[opener].match(self._buffer, end):
                end, depth = found.end(), depth + (1 if found[1] == opener else -1)
            else:
                self._read_more()
        return end

    def _peek(self) -> bytes:
        while True:
            if space := _SPACE.match(self._buffer):
                del self._buffer[: space.end()]
            if self._buffer:
                return bytes(self._buffer[:1])
            self._read_more()

    def _expect(self, *allowed: bytes) -> bytes:
        if (found := self._peek()) not in allowed:
            if self._position == 0:
                raise ValueError("it does not start with {, as LEAF's JSON in UTF-8 does")
            raise self._invalid(0)
        del self._buffer[:1]
        return found

    @property
    def _position(self) -> int:
        return self._bytes_read - len(self._buffer)

    def _invalid(self, offset: int) -> ValueError:
        return ValueError(f"it is not valid JSON near byte {self._position + offset}")

    def _read_more(self) -> None:
        if len(self._buffer) > limits.RECORD_BYTES:
            raise ValueError(
                f"one value is over the limit of {limits.RECORD_BYTES / limits.GB:g} GB"
            )
        if self._bytes_read > limits.SHARD_BYTES:
            raise ValueError(
                f"it unpacks to over the limit of {limits.SHARD_BYTES / limits.GB:g} GB"
            )
        # Growing by a share keeps the repeated searches of a long value linear.
        chunk = self._file.read(max(_CHUNK, len(self._buffer) // 2))
        if not chunk:
            raise ValueError("the JSON ends early; the file is empty or was cut short")
        self._bytes_read += len(chunk)
        self._buffer += chunk

"""The encoding of a text file that a person or a spreadsheet saved."""

from collections.abc import Iterable

CHUNK_BYTES = 2**16
# What spreadsheets save in. With more code pages, a few accents are often taken for another script.
_CANDIDATES = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]


def encoding_of(chunks: Iterable[bytes]) -> str:
    """By the first chunk that has more than ASCII in it, since the others could be any."""
    for chunk in chunks:
        if not chunk.isascii() or b"\0" in chunk:
            import chardet

            return chardet.detect(chunk, include_encodings=_CANDIDATES)["encoding"] or "utf-8"
    return "utf-8"

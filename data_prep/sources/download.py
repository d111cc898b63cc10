"""Downloading a source once, into a cache."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import pooch
from rich.progress import DownloadColumn, Progress

from fedpace.common.environment import cache_folder
from fedpace.common.errors import InputError
from fedpace.data_prep.files import progress_bar

TIMEOUT_SECONDS = 30
"""The timeout for connecting, and for each part of the response."""
_ADVICE = "Try again, use --mirror, or download it yourself and give its folder."


class Remote(NamedTuple):
    """A file to download, with its checksum."""

    base: str
    name: str
    checksum: str
    """The checksum, as ALGORITHM:DIGEST."""


_NIST = "https://s3.amazonaws.com/nist-srd/SD19"
BY_CLASS = Remote(_NIST, "by_class.zip", "md5:79572b1694a8506f2b722c7be54130c4")
BY_WRITE = Remote(_NIST, "by_write.zip", "md5:a29f21babf83db0bb28a2f77b2b456cb")
TFF_EMNIST = Remote(
    "https://storage.googleapis.com/tff-datasets-public",
    "fed_emnist.tar.bz2",
    "sha256:fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
)


class _TqdmAdapter:
    """An adapter that gives a rich progress bar the tqdm interface that pooch uses."""

    total = 0

    def __init__(self, progress: Progress, name: str) -> None:
        self._progress, self._task = progress, progress.add_task(name, total=None)

    def update(self, size: int) -> None:
        self._progress.update(self._task, advance=size, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.stop_task(self._task)


def download(remote: Remote, mirror: str | None) -> Path:
    """Return the path of a file in the cache, downloading and verifying it first if needed."""
    url = f"{(mirror or remote.base).rstrip('/')}/{remote.name}"
    cache = cache_folder()
    pooch.get_logger().setLevel(logging.WARNING)

    def fetch(url: str, target: str, registry: Any) -> None:
        with progress_bar(DownloadColumn()) as progress:
            bar = _TqdmAdapter(progress, remote.name)
            pooch.HTTPDownloader(bar, 1 << 16, timeout=TIMEOUT_SECONDS)(url, target, registry)

    try:
        return Path(pooch.retrieve(url, remote.checksum, path=cache, downloader=fetch))
    except OSError as error:
        raise InputError(f"Cannot download {url} into {cache}: {error}\n{_ADVICE}") from error
    except ValueError as error:
        raise InputError(
            f"{url} does not have the checksum {remote.checksum}, so it was discarded.\n{_ADVICE}"
        ) from error

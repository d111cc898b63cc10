"""A zip of any source other than a folder of images, which is read where it is."""

import zipfile
from pathlib import Path, PurePosixPath

from fedpace.data_prep import limits
from fedpace.data_prep.files import entries, is_litter
from fedpace.data_prep.sources import file_sets
from fedpace.data_prep.splits import side_of


def unpack(path: Path, scratch: Path) -> Path:
    """Gives the file or the folder that is the source."""
    target = scratch / path.name
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not any(map(is_litter, m.filename.split("/")))]
        if any(member.flag_bits & 1 for member in members):
            raise ValueError("the zip has a password; unpack it first")
        tables = (m for m in members if file_sets.is_data(PurePosixPath(m.filename)))
        limits.check_table(f"{path}, unpacked,", sum(member.file_size for member in tables))
        size = sum(member.file_size for member in members)
        limits.check_size(f"{path}, unpacked,", size, limits.SHARD_BYTES, "Unpack it first.")
        target.mkdir()
        try:
            archive.extractall(target, members)
        except NotImplementedError as error:
            raise ValueError(f"{error}; unpack it first") from None
    # Zips often wrap everything in one more folder.
    while target.is_dir() and len(inside := entries(target)) == 1 and not _is_a_side(inside[0]):
        target = inside[0]
    return target


def _is_a_side(path: Path) -> bool:
    return path.is_dir() and side_of(path.name) is not None

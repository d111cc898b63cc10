"""Detecting a source's format, and opening it."""

import os
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath

from fedpace.common.data import tff_layout
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.files import entries, is_system_file, suffix, wrap_read_errors
from fedpace.data_prep.options import SPLIT_OPTIONS, PrepareOptions
from fedpace.data_prep.source import Source
from fedpace.data_prep.sources import arrays, celeba, file_sets, in_memory, synthetic, tff
from fedpace.data_prep.sources.image_files import SUFFIXES as IMAGE_SUFFIXES
from fedpace.data_prep.sources.image_files import ImageStore
from fedpace.data_prep.sources.image_folder import open_image_folder
from fedpace.data_prep.sources.leaf_json import open_leaf
from fedpace.data_prep.sources.nist import open_nist
from fedpace.data_prep.splits import ParsedName, SplitId, detect_split, map_splits, split_id_of

_GENERATED: dict[str, Callable[[PrepareOptions], Source]] = {
    "synthetic": synthetic.fedprox,
    "synthetic-iid": lambda options: synthetic.fedprox(options, iid=True),
    "leaf-synthetic": synthetic.leaf,
}
_DOWNLOADED = ("femnist", "tff-femnist")
NAMES = (*_DOWNLOADED, *_GENERATED)
_PARTS_OF_SETS = ("by_class", "by_write", celeba.IDENTITIES, celeba.ATTRIBUTES)
# What other tools, and fedpace, put beside data.
_NOT_DATA = ("config.json", "schema.json", "metadata.json", "dataset-metadata.json")
_KNOWN = (
    "CSV, .xlsx, JSON Lines, Parquet, .npz, folders of images, idx files, LEAF JSON, TFF's HDF5, "
    "NIST, CelebA, or a zip of one of these"
)


def name_of(source: object) -> str:
    """Return a source's path, or the name of its type if it is in memory."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def prepared_dataset(source: object) -> Dataset | None:
    """Open the source as a dataset if fedpace prepared it, and otherwise return None."""
    if not (isinstance(source, str | os.PathLike) and Path(source, "train.h5").is_file()):
        return None
    dataset = Dataset.open(Path(source))
    return dataset if dataset.is_ours else None


def open_source(source: object, options: PrepareOptions, scratch: Path) -> Source:
    """Open a path, a named source or data in memory.

    A non-empty folder takes precedence over a named source.
    """
    name = name_of(source)
    if not isinstance(source, str | os.PathLike):
        with wrap_read_errors(f"The {name}"):
            return in_memory.open_object(f"The {name}", source, options)
    path = Path(name)
    with wrap_read_errors(path):
        if path.is_file():
            return _open_file(path, options, scratch)
        if path.is_dir() and entries(path):
            return _open_folder(path, options, scratch)
        if name in _GENERATED:
            return _GENERATED[name](options)
        if name in _DOWNLOADED:
            return _download(name, options, scratch)
        if path.exists():
            raise InputError(f"{path} is empty, or is not a file or a folder. Check the path.")
    names = ", ".join(NAMES)
    raise InputError(f"{path} does not exist. Give a file, a folder, or one of: {names}.")


def _download(name: str, options: PrepareOptions, scratch: Path) -> Source:
    from fedpace.data_prep.sources import download

    if name == "femnist":
        by_class = download.download(download.BY_CLASS, options.mirror)
        source = open_nist(by_class, download.download(download.BY_WRITE, options.mirror), options)
    else:
        archive = download.download(download.TFF_EMNIST, options.mirror)
        source = tff.open_archive(archive, options, scratch)
    source.supported |= {"mirror"}
    return source


def _open_file(path: Path, options: PrepareOptions, scratch: Path) -> Source:
    kind = suffix(path)
    if kind == ".json":
        return open_leaf([path], [], options, scratch)
    if kind in tff_layout.SUFFIXES:
        return tff.open_hdf5(path, options)
    if path.name.endswith(".tar.bz2"):
        return tff.open_archive(path, options, scratch)
    if path.stem.lower() in _PARTS_OF_SETS or arrays.IDX_NAME.fullmatch(path.name.lower()):
        raise InputError(f"{path} is one file of several. Give the folder that holds them all.")
    if file_sets.is_data(path) or kind in (".txt", ".npy"):
        return file_sets.open_files(path, [file_sets.DataFile(path)], options)
    if kind in IMAGE_SUFFIXES and not options.labelled:
        return open_image_folder(ImageStore(path), options)
    if kind == ".zip" and not path.is_relative_to(scratch):
        return _open_zip(path, options, scratch)
    raise InputError(f"{path} is not a source that fedpace reads: {_KNOWN}.")


def _open_zip(path: Path, options: PrepareOptions, scratch: Path) -> Source:
    store = ImageStore(path)
    names = [PurePosixPath(name) for name in store.others]
    is_other_format = (n.stem.lower() == celeba.IDENTITIES or _is_shard(n) for n in names)
    if _is_of_images(store) and not any(is_other_format):
        return open_image_folder(store, options)
    try:
        return open_source(_unpack(path, scratch), options, scratch)
    except InputError as error:
        raise InputError(str(error).replace(str(scratch / path.name), str(path))) from error


def _is_of_images(store: ImageStore) -> bool:
    """Return whether it holds images, as opposed to tables with a figure or two beside them."""
    tables = sum(file_sets.is_data(PurePosixPath(name)) for name in store.others)
    return len(store.names) > tables and (not tables or any("/" in name for name in store.names))


def _is_shard(path: PurePath) -> bool:
    return suffix(path) == ".json" and path.name.lower() not in _NOT_DATA


def _open_folder(folder: Path, options: PrepareOptions, scratch: Path) -> Source:
    if source := _open_leaf_folder(folder, options, scratch):
        return source
    inside = entries(folder)
    if identities := celeba.find(folder, celeba.IDENTITIES):
        return celeba.open_celeba(folder, identities, options)
    nist = [[p for p in inside if p.name in (n, f"{n}.zip")] for n in ("by_class", "by_write")]
    if any(nist):
        if not all(nist):
            raise InputError(f"{folder} needs both of NIST's by_class.zip and by_write.zip.")
        return open_nist(nist[0][-1], nist[1][-1], options)
    if _files(folder, *tff_layout.SUFFIXES):
        return tff.open_hdf5(folder, options)
    if idx := [p for p in inside if p.is_file() and arrays.IDX_NAME.fullmatch(p.name.lower())]:
        return arrays.open_idx(idx, options)
    if _is_of_images(store := ImageStore(folder)):
        return open_image_folder(store, options)
    if files := file_sets.find(folder):
        return file_sets.open_files(folder, files, options)
    if len(packed := _files(folder, ".bz2")) == 1:
        return tff.open_archive(packed[0], options, scratch)
    raise InputError(f"{folder} holds nothing that fedpace reads: {_KNOWN}.")


def _open_leaf_folder(folder: Path, options: PrepareOptions, scratch: Path) -> Source | None:
    """Open a folder of LEAF's JSON, or return None.

    LEAF keeps every stage side by side under data/. Its split flags select the unsplit stage.
    """
    for root in (folder, folder / "data"):
        inner = entries(root) if root.is_dir() else []
        shards = {p.name: _files(p, ".json") for p in inner if split_id_of(p.name) is not None}
        shards = {name: files for name, files in shards.items() if files}
        train = [f for name in shards if split_id_of(name) == SplitId.TRAIN for f in shards[name]]
        unsplit = _files(root / "all_data", ".json")
        if unsplit and (not train or (options.given & SPLIT_OPTIONS and not options.resplit)):
            return open_leaf(unsplit, [], options, scratch)
        if not shards:
            continue
        _, test_folders = _train_and_test(detect_split(root, shards) or {})
        if test := [file for name in test_folders for file in shards[name]]:
            return open_leaf(train, test, options, scratch)
        lacking, found = "test" if train else "train", next(iter(shards))
        raise InputError(
            f"{root / lacking} has no JSON. To split {root / found} again, give that folder."
        )
    loose = {path.name: path for path in _files(folder, ".json") if _is_shard(path)}
    if split := detect_split(folder, loose):
        train, test = ([loose[name] for name in names] for names in _train_and_test(split))
        return open_leaf(train, test, options, scratch)
    return open_leaf(list(loose.values()), [], options, scratch) if loose else None


def _train_and_test(split: dict[str, ParsedName]) -> list[list[str]]:
    """Return the names that are trained on, and those that are tested on."""
    kept = map_splits({parsed.split_id for parsed in split.values()})
    return [
        [name for name, parsed in split.items() if kept.get(parsed.split_id) == wanted]
        for wanted in (SplitId.TRAIN, SplitId.TEST)
    ]


def _files(folder: Path, *suffixes: str) -> list[Path]:
    inside = entries(folder) if folder.is_dir() else []
    return [path for path in inside if suffix(path) in suffixes and not path.is_dir()]


def _unpack(path: Path, scratch: Path) -> Path:
    """Unpack a zip into `scratch`, and return the file or folder that is the source."""
    target = scratch / path.name
    with zipfile.ZipFile(path) as archive:
        members = [
            m for m in archive.infolist() if not any(map(is_system_file, m.filename.split("/")))
        ]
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
    while target.is_dir() and len(inside := entries(target)) == 1:
        if inside[0].is_dir() and split_id_of(inside[0].name) is not None:
            break
        target = inside[0]
    return target

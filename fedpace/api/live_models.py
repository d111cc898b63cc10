"""A model or a builder that exists only in the caller's process, as a file that a run can load."""

import base64
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from common.atomic_files import write_atomically
from common.errors import InputError, gist
from common.own_code import OwnCode
from fedpace.api.live_digests import digest_of, is_model, is_own

# Python code, like any other file that a run's model.name may point to.
_LOADER = '''"""A model that was given to fedpace from Python {}.{}, which is needed to load it."""

import base64
import pickle

_PICKLED = {!r}


def build(input_shape, num_classes):
    given = pickle.loads(base64.b64decode(_PICKLED))
    if callable(given):
        return given(input_shape, num_classes)
    import pathlib
    import tempfile

    import keras

    saved, custom_objects = given
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "model.keras").write_bytes(saved)
        return keras.saving.load_model(f"{{folder}}/model.keras", custom_objects, safe_mode=False)
'''


class LiveModels:
    """Keeps them in the folder of a run or a study, under names that follow their content. Use it
    in a `with`, which removes new files again if the settings are refused."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._was_there, self._written = folder, folder.exists(), list[Path]()

    def __enter__(self) -> "LiveModels":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, InputError) and self._written:
            for path in self._written:
                path.unlink()
            if not self._was_there:
                with suppress(OSError):
                    self._folder.rmdir()

    def name_of(self, given: Any) -> str:
        """What stands for it as model.name."""
        try:
            title, content, identity = _of_model(given) if is_model(given) else _of_builder(given)
        except Exception as error:
            raise InputError(
                f"model.name: {given!r} cannot be passed to the process that trains "
                f"({gist(error)}). Give a function build(input_shape, num_classes) that makes all "
                "that it needs, or put one in a file and give file.py:build."
            ) from error
        return self._keep(title, content, identity)

    def copy_of(self, file: Path) -> str:
        """A saved model, which a notebook may well save over."""
        digest = OwnCode(file, "").digest("model")
        return (
            str(file)
            if file.parent == self._folder
            else self._keep(file.stem, file.read_bytes(), digest)
        )

    def _keep(self, title: str, content: bytes, identity: str) -> str:
        is_saved = not content.startswith(_LOADER[:9].encode())
        path = self._folder / f"{title}-{identity[:12]}{'.keras' if is_saved else '.py'}"
        if not path.exists():
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}.") from error
            self._written.append(path)
        return str(OwnCode(path, "" if is_saved else "build"))


def _of_builder(function: Any) -> tuple[str, bytes, str]:
    """A title, the file's content and a digest."""
    title = re.sub(r"\W", "", getattr(function, "__name__", ""))[:40] or "builder"
    return title, _loader(function), digest_of(function)


def _of_model(model: Any) -> tuple[str, bytes, str]:
    import keras

    custom = {keras.saving.get_registered_name(each): each for each in _custom_parts(model)}
    custom |= {each.__name__: each for each in custom.values()}
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        model.save(path := Path(scratch, "model.keras"))
        saved = path.read_bytes()
        keras.saving.load_model(path, custom, safe_mode=False)
    is_plain = not (
        custom or any(isinstance(x, keras.layers.Lambda) for x in model._flatten_layers())
    )
    content = saved if is_plain else _loader((saved, custom))
    return "model", content, digest_of((model, sorted(custom.items())))


def _custom_parts(model: Any) -> Iterator[Any]:
    """The classes and functions that Keras cannot find by itself."""
    import keras

    layers = list(model._flatten_layers())
    parts = [value for layer in layers for value in (layer, *vars(layer).values())]
    parts += keras.tree.flatten([getattr(model._compile_metrics, "_user_metrics", None)])
    kinds = (
        keras.Layer,
        keras.Loss,
        keras.Metric,
        keras.Optimizer,
        keras.Initializer,
        keras.Regularizer,
    )
    for part in parts:
        found = type(part) if isinstance(part, (*kinds, keras.constraints.Constraint)) else part
        if (
            isinstance(found, type | FunctionType)
            and is_own(found)
            and found.__name__ != "<lambda>"
        ):
            yield found


def _loader(given: Any) -> bytes:
    import cloudpickle

    with ExitStack() as stack:
        for module in [
            m for m in list(sys.modules.values()) if type(m) is ModuleType and is_own(m)
        ]:
            stack.enter_context(_by_value(module))
        pickled = base64.b64encode(cloudpickle.dumps(given))
    return _LOADER.format(*sys.version_info[:2], pickled).encode()


@contextmanager
def _by_value(module: ModuleType) -> Iterator[None]:
    import cloudpickle

    is_new = sys.modules.get(module.__name__) is module
    if is_new := is_new and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if is_new:
            cloudpickle.unregister_pickle_by_value(module)

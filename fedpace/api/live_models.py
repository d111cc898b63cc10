"""A model or a builder that exists only in the caller's process, as a file that a run can load."""

import base64
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fedpace.api.live_digests import digest_of, is_model, is_own
from fedpace.common.data import schema_file
from fedpace.common.errors import InputError, gist
from fedpace.common.files import write_atomically
from fedpace.common.plugins import Plugin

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
    import warnings

    import keras

    saved, custom_objects, weights = given
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        pathlib.Path(folder, "model.keras").write_bytes(saved)
        model = keras.saving.load_model(f"{{folder}}/model.keras", custom_objects, safe_mode=False)
    if weights:
        model.set_weights(weights)
    return model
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
        digest = Plugin(file, "").digest("model")
        # A run's own model stays beside its schema, by which it is checked.
        if file.parent == self._folder or file.with_name(schema_file.FILE_NAME).exists():
            return str(file)
        return self._keep(file.stem, file.read_bytes(), digest)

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
        return str(Plugin(path, "" if is_saved else "build"))


def _of_builder(function: Any) -> tuple[str, bytes, str]:
    """A title, the file's content and a digest."""
    title = re.sub(r"\W", "", getattr(function, "__name__", ""))[:40] or "builder"
    keras = sys.modules.get("keras")
    if not keras or (policy := keras.config.dtype_policy().name) == "float32":
        return title, _loader(function), digest_of(function)

    def under_policy(*arguments: Any) -> Any:
        import keras

        keras.config.set_dtype_policy(policy)
        return function(*arguments)

    return title, _loader(under_policy), digest_of((function, policy))


def _of_model(model: Any) -> tuple[str, bytes, str]:
    import keras

    custom = {keras.saving.get_registered_name(each): each for each in _custom_parts(model)}
    custom |= {each.__name__: each for each in custom.values()}
    with (
        tempfile.TemporaryDirectory(prefix="fedpace-") as scratch,
        warnings.catch_warnings(action="ignore"),
    ):
        model.save(path := Path(scratch, "model.keras"))
        saved, copy = path.read_bytes(), keras.saving.load_model(path, custom, safe_mode=False)
    # Keras's file has LoRA's factors merged into the kernels.
    weights = model.get_weights() if any(v.name.startswith("lora_") for v in model.weights) else []
    _check_alike(model, copy)
    has_lambda = any(isinstance(x, keras.layers.Lambda) for x in model._flatten_layers())
    content = _loader((saved, custom, weights)) if custom or weights or has_lambda else saved
    return "model", content, digest_of((model, sorted(custom.items())))


def _check_alike(model: Any, copy: Any) -> None:
    """A layer's config may leave out what it computes with."""
    for given in getattr(model, "inputs", None) or []:
        shape = [2 if length is None else length for length in given.shape]
        x = np.random.default_rng(0).uniform(0, 2, shape).astype(given.dtype)
        try:
            first, again, copied = (np.asarray(each(x), float) for each in (model, model, copy))
        except Exception:
            # The run then says why, with samples like the data's.
            return
        if np.array_equal(first, again) and not np.allclose(first, copied, 1e-2, 1e-4):
            raise ValueError("Keras's saved copy of it gives other outputs")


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

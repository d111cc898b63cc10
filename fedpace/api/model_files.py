"""Saving a model or a builder from the caller's process as a file that a run can load."""

import base64
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fedpace.api.model_digest import digest_of, is_model, is_user_code
from fedpace.common.data import schema_file
from fedpace.common.errors import InputError, summarize_error
from fedpace.common.files import write_atomically
from fedpace.common.plugins import Plugin

# A pickled model is wrapped in a Python file, so that model.name can load it like any builder.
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


class ModelFiles:
    """The model files in the folder of a run or a study, named by their content.

    Use it in a `with` block, which removes the new files if the settings turn out to be invalid.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._existed, self._written = folder, folder.exists(), list[Path]()

    def __enter__(self) -> "ModelFiles":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, InputError) and self._written:
            for path in self._written:
                path.unlink()
            if not self._existed:
                with suppress(OSError):
                    self._folder.rmdir()

    def name_of(self, model: Any) -> str:
        """Save a Keras model or a builder function, and return the model.name that loads it."""
        try:
            stem, content, digest = (_export_model if is_model(model) else _export_builder)(model)
        except Exception as error:
            raise InputError(
                f"model.name: {model!r} cannot be passed to the worker process "
                f"({summarize_error(error)}). Give a function build(input_shape, num_classes) that "
                "creates "
                "everything it uses, or put one in a file and give file.py:build."
            ) from error
        return self._store(stem, content, digest)

    def copy_of(self, file: Path) -> str:
        """Copy a saved model, which a notebook may later overwrite, and return its model.name."""
        digest = Plugin(file, "").digest("model")
        # A model that a run saved stays beside its schema, against which it is checked.
        if file.parent == self._folder or file.with_name(schema_file.FILE_NAME).exists():
            return str(file)
        return self._store(file.stem, file.read_bytes(), digest)

    def _store(self, stem: str, content: bytes, digest: str) -> str:
        is_saved = not content.startswith(_LOADER[:9].encode())
        path = self._folder / f"{stem}-{digest[:12]}{'.keras' if is_saved else '.py'}"
        if not path.exists():
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}.") from error
            self._written.append(path)
        return str(Plugin(path, "" if is_saved else "build"))


def _export_builder(function: Any) -> tuple[str, bytes, str]:
    """Return the file's stem, its content and the builder's digest."""
    stem = re.sub(r"\W", "", getattr(function, "__name__", ""))[:40] or "builder"
    keras = sys.modules.get("keras")
    if not keras or (policy := keras.config.dtype_policy().name) == "float32":
        return stem, _loader(function), digest_of(function)

    def under_policy(*arguments: Any) -> Any:
        import keras

        keras.config.set_dtype_policy(policy)
        return function(*arguments)

    return stem, _loader(under_policy), digest_of((function, policy))


def _export_model(model: Any) -> tuple[str, bytes, str]:
    import keras

    custom = {keras.saving.get_registered_name(each): each for each in _custom_objects(model)}
    custom |= {each.__name__: each for each in custom.values()}
    with (
        tempfile.TemporaryDirectory(prefix="fedpace-") as scratch,
        warnings.catch_warnings(action="ignore"),
    ):
        model.save(path := Path(scratch, "model.keras"))
        saved, copy = path.read_bytes(), keras.saving.load_model(path, custom, safe_mode=False)
    # Keras's file has LoRA's factors merged into the kernels.
    weights = model.get_weights() if any(v.name.startswith("lora_") for v in model.weights) else []
    _check_same_outputs(model, copy)
    has_lambda = any(isinstance(x, keras.layers.Lambda) for x in model._flatten_layers())
    content = _loader((saved, custom, weights)) if custom or weights or has_lambda else saved
    return "model", content, digest_of((model, sorted(custom.items())))


def _check_same_outputs(model: Any, copy: Any) -> None:
    """Raise if the reloaded copy differs, as when a layer's config omits one of its settings."""
    for tensor in getattr(model, "inputs", None) or []:
        shape = [2 if length is None else length for length in tensor.shape]
        x = np.random.default_rng(0).uniform(0, 2, shape).astype(tensor.dtype)
        try:
            first, again, copied = (np.asarray(each(x), float) for each in (model, model, copy))
        except Exception:
            # The run reports this error itself, on samples that fit the dataset.
            return
        if np.array_equal(first, again) and not np.allclose(first, copied, 1e-2, 1e-4):
            raise ValueError("saving and reloading it with Keras changes its outputs")


def _custom_objects(model: Any) -> Iterator[Any]:
    """Yield the user's classes and functions that Keras needs in order to load the model."""
    import keras

    layers = list(model._flatten_layers())
    parts = [value for layer in layers for value in (layer, *vars(layer).values())]
    parts += keras.tree.flatten([getattr(model._compile_metrics, "_user_metrics", None)])
    kinds = keras.Layer | keras.Loss | keras.Metric | keras.Optimizer
    kinds |= keras.Initializer | keras.Regularizer | keras.constraints.Constraint
    for part in parts:
        found = type(part) if isinstance(part, kinds) else part
        if (
            isinstance(found, type | FunctionType)
            and is_user_code(found)
            and found.__name__ != "<lambda>"
        ):
            yield found


def _loader(given: Any) -> bytes:
    """Return a Python file that holds `given`, pickled with all the user's code that it needs."""
    import cloudpickle

    with ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            is_module = type(module) is ModuleType and module.__name__ == name
            if is_module and is_user_code(module) and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickled = base64.b64encode(cloudpickle.dumps(given))
    return _LOADER.format(*sys.version_info[:2], pickled).encode()

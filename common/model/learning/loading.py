"""Putting saved weights into a model that was just built."""

import re
import tempfile
import warnings
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import keras
from keras import ops

from fedpace.common.data import schema_file
from fedpace.common.data.schema import Schema, differences
from fedpace.common.errors import InputError, gist
from fedpace.common.model.global_model import WEIGHTS_FILE, saved_model, weights_file
from fedpace.common.model.learning.checks import lora_factors

_NEEDS_CODE = re.compile(r"Could not locate \w+ ('.*?')|safe_mode")
_NOT_WEIGHTS = {"optimizer", "metrics", "_metrics", "_compile_metrics", "_loss_tracker"}


def load_whole(file: Path, schema: Schema) -> Any:
    _check_same_meaning("model.name", file, schema)
    try:
        # Keras warns of an optimiser that has no variables yet, and they start afresh anyway.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return keras.saving.load_model(file)
    except (TypeError, ValueError) as error:
        if not (found := _NEEDS_CODE.search(str(error))):
            raise
        raise InputError(
            f"{file} needs {found[1] or 'a Lambda layer'}, which is code of your own. Load it in a "
            "function and give file.py:build, or give the model to fedpace.run."
        ) from error


def start_from(given: str, model: Any, schema: Schema) -> list[str]:
    """Gives warnings."""
    file = weights_file(given)
    _check_same_meaning("model.weights", file, schema)
    # Keras merges LoRA's factors into the kernel when it saves, and zeroes both when it loads.
    # Neither then has a gradient. With A as it was drawn and B at zero, the model is the same.
    drawn = [(a, ops.convert_to_numpy(a)) for a, _ in lora_factors(model)]
    optimizer, model.optimizer = getattr(model, "optimizer", None), None
    try:
        model.load_weights(file)
        unused = _unused(file, model)
    except Exception as error:
        raise InputError(f"model.weights: {file} does not fit the model. {gist(error)}") from error
    finally:
        model.optimizer = optimizer
    for variable, value in drawn:
        variable.assign(value)
    return [f"The model has no place for {', '.join(unused[:5])} in {file}."] * bool(unused)


def _unused(file: Path, model: Any) -> list[str]:
    """Keras complains of layers that a file lacks, and not of those that it has to spare."""
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        model.save_weights(own := Path(scratch, WEIGHTS_FILE))
        return sorted(_layers_in(file) - _layers_in(own))


def _layers_in(file: Path) -> set[str]:
    names: list[str] = []
    with ExitStack() as stack:
        source: Any = file
        if file.suffix == ".keras":
            archive = stack.enter_context(zipfile.ZipFile(file))
            source = stack.enter_context(archive.open(WEIGHTS_FILE))
        stack.enter_context(h5py.File(source, "r")).visit(names.append)
    arrays = (
        name for name in names if "/vars/" in name and _NOT_WEIGHTS.isdisjoint(name.split("/"))
    )
    return {name.partition("/vars/")[0] for name in arrays}


def _check_same_meaning(key: str, weights: Path, schema: Schema) -> None:
    """A run's folder says what its model's inputs and outputs stand for."""
    run, file = weights.parent, weights.with_name(schema_file.FILE_NAME)
    is_a_runs = file.is_file() and weights == saved_model(run)
    if is_a_runs and (clashes := list(differences(schema_file.read_schema(run), schema))):
        raise InputError(
            f"{key}: {run} was trained on data that means something else: "
            f"{'; '.join(clashes)}. Prepare this data with --like {file}. To start from those "
            f"weights all the same, give a copy of {weights.name} outside that folder."
        )

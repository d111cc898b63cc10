"""Building a `Learner` from a model's name, and loading saved models and weights."""

import random
import re
import tempfile
import warnings
import zipfile
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
from keras import ops

from fedpace.common.data import schema_file
from fedpace.common.data.differences import differences
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, summarize_error
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.global_model import WEIGHTS_FILE, WIDTHS_FOLDER, saved_model, weights_file
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.checks import lora_factors, validate_objective
from fedpace.common.model.learning.compiled_metrics import CompiledMetrics
from fedpace.common.model.learning.custom_objective import CustomObjective
from fedpace.common.model.learning.layer_outputs import LayerOutputs
from fedpace.common.model.learning.learner import Learner
from fedpace.common.model.learning.multitask_head import named_head
from fedpace.common.model.learning.properties import ModelProperties, inspect_model
from fedpace.common.model.narrowing.graph import ChannelGraph
from fedpace.common.model.options import ModelOptions
from fedpace.common.model.pretrained.files import (
    check_installed,
    has_pretrained_layers,
    is_pretrained,
    locate,
)
from fedpace.common.model.pretrained.network import BASE, import_keras_hub
from fedpace.common.model.pretrained.tokenizer import PretrainedTokenizer
from fedpace.common.model.pretrained.tuning import PretrainedModel
from fedpace.common.model.text import HashedWords, TextEncoder, Tokenizer
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import Plugin, wrap_user_errors
from fedpace.common.seeding import stream

_NEEDS_CODE = re.compile(r"Could not locate \w+ ('.*?')|safe_mode")
_NOT_WEIGHTS = {"optimizer", "metrics", "_metrics", "_compile_metrics", "_loss_tracker"}


def build(
    name: str,
    schema: Schema,
    seed: int,
    device: str | None,
    objective: ObjectiveFile | None,
    width: float,
    options: ModelOptions,
) -> Learner:
    """Build and check a model. It seeds global generators, so call it through `build_learner`."""
    # Keras's own layers draw from Python's generator alone, and seeding TensorFlow's would make it
    # set up all of its kernels again.
    set_seed = keras.utils.set_random_seed if Plugin.named(name) else random.seed
    set_seed(int(stream(seed, "model").integers(2**31)))
    code = Plugin.named(name)
    function = code.load("model") if code and code.member else None
    if code and code.member and function is None:
        raise InputError(
            f"model.name: {code.file} has no function {code.member}(input_shape, num_classes). "
            "Define it, or name another function."
        )
    properties, metrics = ModelProperties(named_head(None, schema)), CompiledMetrics()
    structure, pretrained, stored = None, None, schema
    with _on_device(device), wrap_model_errors(name, schema):
        text = text_encoder(name, schema, options)
        schema = text.schema if text else schema
        if is_pretrained(name):
            pretrained = PretrainedModel(locate(name), schema, options, width)
            model, properties = pretrained.model, replace(properties, frozen=pretrained.frozen)
            structure = pretrained.structure() if width < 1 else None
        elif not code:
            model = ARCHITECTURES[name].build(schema)
        else:
            shape, classes = schema.input_shape, schema.classes
            model = _load_model(code.file, stored) if function is None else function(shape, classes)
            _check_inputs(name, model, schema)
            properties = inspect_model(name, model, schema)
        if width < 1 and not pretrained:
            graph = ChannelGraph(name, model, properties.frozen)
            structure = graph.structure(Learner(model, schema, properties, metrics).trainable)
            model = graph.narrowed(width)
        if code:
            metrics = CompiledMetrics.of(model, properties, schema)
    learner = Learner(model, schema, properties, metrics)
    learner.structure, learner.text, learner.pretrained = structure, text, pretrained
    if objective:
        with _on_device(device):
            layers = LayerOutputs(model, schema)
            learner.objective = CustomObjective(objective, schema.classes, layers)
            validate_objective(learner)
    return learner


def text_encoder(name: str, schema: Schema, options: ModelOptions) -> TextEncoder | None:
    """Return what turns the data's free text into a model's tokens, if it has any. `name` may also
    be the file of a saved model."""
    if not schema.text_columns:
        if options.max_tokens:
            raise InputError(
                "model.max_tokens does nothing, as the data has no --text-column. Remove it."
            )
        return None
    tokenizer: Tokenizer | None = None
    if is_pretrained(name):
        tokenizer = PretrainedTokenizer.of(locate(name), options.max_tokens)
    elif name.endswith(".keras"):
        tokenizer = PretrainedTokenizer.saved_in(Path(name), options.max_tokens)
    return TextEncoder(schema, tokenizer or HashedWords(options.max_tokens))


def load_saved(file: Path, **options: Any) -> Any:
    """Load a .keras file, which may have layers of keras-hub."""
    if has_pretrained_layers(file):
        check_installed(str(file))
        import_keras_hub()
    model = keras.saving.load_model(file, **options)
    # Keras rebuilds the parts of a frozen transformer layer as trainable.
    for base in (layer for layer in model.layers if layer.name == BASE and not layer.trainable):
        for layer in base._flatten_layers():
            layer.trainable = False
    return model


def wrap_model_errors(name: str, schema: Schema) -> AbstractContextManager[None]:
    """Turn whatever a model's code raises into an InputError that names the model and the data."""
    return wrap_user_errors(f"The model {name} fails on {schema}", name, sparing=(InputError,))


def _on_device(device: str | None) -> Any:
    return keras.device(device) if device else nullcontext()


def _check_inputs(name: str, model: Any, schema: Schema) -> None:
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} must return a Keras model, not {type(model).__name__}.")
    if any(tensor.dtype == "string" for tensor in getattr(model, "inputs", None) or []):
        raise InputError(
            f"The model {name} takes strings, and a text comes as the ids of its hashed words. "
            "Take integers into an Embedding, or use a pretrained model."
        )
    # This also creates the weights of a model that is built on its first call.
    wiring.call(model, schema, np.zeros((2, *schema.input_shape), schema.input_dtype))


def _load_model(file: Path, schema: Schema) -> Any:
    _check_same_schema("model.name", file, schema)
    try:
        # Keras warns of an optimiser that has no variables yet, and they are reset anyway.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return load_saved(file)
    except (TypeError, ValueError) as error:
        if not (match := _NEEDS_CODE.search(str(error))):
            raise
        raise InputError(
            f"{file} needs {match[1] or 'a Lambda layer'}, which is custom code. Load it in a "
            "function and give file.py:build, or give the model to fedpace.run."
        ) from error


def load_weights(source: str, model: Any, schema: Schema) -> list[str]:
    """Load the file or run that model.weights names into the model, and return any warnings."""
    file = weights_file(source)
    _check_same_schema("model.weights", file, schema)
    # Keras merges LoRA's factors into the kernel when it saves, and zeroes both when it loads.
    # Neither then has a gradient. With A as initialised and B at zero, the model is the same.
    initial = [(a, ops.convert_to_numpy(a)) for a, _ in lora_factors(model)]
    optimizer, model.optimizer = getattr(model, "optimizer", None), None
    try:
        model.load_weights(file)
        unused = _unused_layers(file, model)
    except Exception as error:
        if file.parent.name == WIDTHS_FOLDER or (file.parent / WIDTHS_FOLDER).is_dir():
            raise InputError(
                f"model.weights: {file} does not fit the full model, and may be a sub-model. To go "
                "on from one, give its file as model.name."
            ) from error
        raise InputError(
            f"model.weights: {file} does not fit the model. Give weights that were saved from the "
            f"same architecture. {summarize_error(error)}"
        ) from error
    finally:
        model.optimizer = optimizer
    for variable, value in initial:
        variable.assign(value)
    warning = (
        f"model.weights: {file} has weights for {', '.join(unused[:5])}, which the model lacks. "
        "They are ignored, so check that this is the right file."
    )
    return [warning] if unused else []


def _unused_layers(file: Path, model: Any) -> list[str]:
    """List the layers that only the file has. Keras reports only those that the file lacks."""
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        model.save_weights(saved := Path(scratch, WEIGHTS_FILE))
        return sorted(_layers_in(file) - _layers_in(saved))


def _layers_in(file: Path) -> set[str]:
    names: list[str] = []
    with ExitStack() as stack:
        source: Any = file
        if file.suffix == ".keras":
            archive = stack.enter_context(zipfile.ZipFile(file))
            source = stack.enter_context(archive.open(WEIGHTS_FILE))
        stack.enter_context(h5py.File(source, "r")).visit(names.append)
    arrays = (n for n in names if "/vars/" in n and _NOT_WEIGHTS.isdisjoint(n.split("/")))
    return {name.partition("/vars/")[0] for name in arrays}


def _check_same_schema(key: str, weights: Path, schema: Schema) -> None:
    """Refuse a run's saved model if its inputs or outputs mean something else for this data."""
    run, file = weights.parent, weights.with_name(schema_file.FILE_NAME)
    is_from_run = file.is_file() and weights == saved_model(run)
    if is_from_run and (clashes := list(differences(schema_file.read_schema(run), schema))):
        raise InputError(
            f"{key}: {run} was trained on data that means something else: "
            f"{'; '.join(clashes)}. Prepare this data with --like {file}. To start from those "
            f"weights anyway, give a copy of {weights.name} outside that folder."
        )

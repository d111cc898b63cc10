"""Building a task's model on a pretrained base, which keras-hub loads. It is an ordinary Keras
model: the base's own preprocessing, the base, pooling, and a linear head."""

import math
from importlib import import_module
from typing import Any

import keras
from keras import layers, ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.architectures import (
    at_one_labels_rate,
    beside_text,
    text_norm,
    with_ids_embedded,
    with_stable_numbers,
)
from fedpace.common.model.learning.wiring import OTHER_FEATURES, input_name
from fedpace.common.model.pretrained.files import CONFIG, ModelFiles

BASE = "pretrained_base"
TEXT_ENCODERS = "bert", "distilbert", "roberta"
IMAGE_BACKBONES = ("vit",)
# For each class, the squared length of features up to which SGD at a rate of 0.1 is stable.
STABLE_SQUARE = 15


def import_keras_hub() -> Any:
    """Import keras-hub, which also lets Keras load its layers."""
    # keras-hub 0.32 asks for these two where Keras had them until 3.15.
    backend, masking = map(import_module, ("keras.src.backend", "keras.src.backend.common.masking"))
    for name in ("get_keras_mask", "set_keras_mask"):
        vars(backend).setdefault(name, getattr(masking, name))
    return import_module("keras_hub")


def build_network(files: ModelFiles, schema: Schema, with_weights: bool = True) -> Any:
    """Return the model, in which everything trains and the head is zero."""
    config = files.settings(CONFIG)
    kind = config.get("model_type") or ("timm" if "architecture" in config else None)
    if kind not in (*TEXT_ENCODERS, *IMAGE_BACKBONES, "timm") or "registered_name" in config:
        raise InputError(
            f"{files.name} is a model of the type {kind!r:.40}. fedpace takes the text encoders "
            f"{', '.join(TEXT_ENCODERS)}, the image backbone vit, and timm's convolutional ones."
        )
    is_text = kind in TEXT_ENCODERS
    if schema.task == "segmentation" or not (
        schema.text_columns if is_text else schema.kind == "image"
    ):
        wanted = "a table with a --text-column" if is_text else "images"
        raise InputError(
            f"{files.name} gives one vector for each sample of {wanted}, and the data is {schema}. "
            f"Choose another model, such as model.name={schema.default_model}."
        )
    # Without dropout, a frozen base gives the same output every time.
    options = {"dropout": 0.0} if is_text else {}
    backbone = import_keras_hub().models.Backbone.from_preset(
        str(files.folder), load_weights=with_weights, **options
    )
    inputs, features, width = (_on_text if is_text else _on_images)(files, backbone, schema)
    head = layers.Dense(schema.classes, kernel_initializer="zeros", name="head")
    outputs = at_one_labels_rate(schema, head(features))
    outputs = with_stable_numbers(schema, outputs, _stable_norm(width, schema, files))
    return keras.Model(inputs, outputs, name="pretrained")


def _stable_norm(width: int, schema: Schema, files: ModelFiles) -> float:
    """Return the length of a base's features at which the usual learning rate suits the head."""
    if files.settings("1_Pooling/config.json"):
        return math.sqrt(width)
    # Unless a base was trained to spread them, its features all point nearly one way. SGD then
    # oscillates along it, and the sooner the fewer classes there are.
    return math.sqrt(min(width, STABLE_SQUARE * (4 if schema.label_shape else schema.classes)))


def _normalized(pooled: Any, schema: Schema, files: ModelFiles) -> Any:
    features = layers.LayerNormalization(center=False, scale=False, epsilon=1e-6)(pooled)
    factor = text_norm(schema, _stable_norm(pooled.shape[1], schema, files)) / math.sqrt(
        pooled.shape[1]
    )
    return features if factor == 1 else features * factor


def _on_text(files: ModelFiles, backbone: Any, schema: Schema) -> tuple[Any, Any, int]:
    config = files.settings(CONFIG)
    # keras-hub approximates GELU whatever the model was trained with.
    if config.get("hidden_act", config.get("activation")) == "gelu":
        for layer in backbone._flatten_layers():
            if type(layer).__name__ == "TransformerEncoder":
                layer.activation = keras.activations.gelu
                layer._feedforward_intermediate_dense.activation = keras.activations.gelu
    outputs = backbone.output
    base = keras.Model(
        backbone.input,
        outputs["sequence_output"] if isinstance(outputs, dict) else outputs,
        name=BASE,
    )
    takes_first = files.settings("1_Pooling/config.json").get("pooling_mode_cls_token")
    inputs, parts = {}, []
    for column in schema.text_columns:
        ids = inputs[input_name(column.name)] = keras.Input(
            (None,), dtype="int32", name=input_name(column.name)
        )
        mask = ops.cast(
            ops.logical_and(ids >= 0, ops.not_equal(ids, config.get("pad_token_id") or 0)), "int32"
        )
        given = {"token_ids": ids * mask, "padding_mask": mask, "segment_ids": mask * 0}
        tokens = base({name: given[name] for name in backbone.input})
        weights = ops.expand_dims(ops.cast(mask, "float32"), -1)
        mean = ops.sum(tokens * weights, axis=1) / ops.maximum(ops.sum(weights, axis=1), 1.0)
        parts.append(_normalized(tokens[:, 0] if takes_first else mean, schema, files))
    if ranges := [n for c, span in schema.spans if not c.is_text for n in schema.id_ranges[span]]:
        inputs[OTHER_FEATURES] = keras.Input((len(ranges),), name=OTHER_FEATURES)
        parts.append(beside_text(schema, with_ids_embedded(ranges, inputs[OTHER_FEATURES])))
    return inputs, ops.concatenate(parts, axis=1) if parts[1:] else parts[0], parts[0].shape[1]


def _on_images(files: ModelFiles, backbone: Any, schema: Schema) -> tuple[Any, Any, int]:
    if schema.scaling:
        raise InputError(
            f"{files.name} scales the pixels itself. Prepare the images without --scale."
        )
    images = inputs = keras.Input(schema.input_shape)
    images = 1 - images if schema.light_background else images
    images = ops.repeat(images, 3, axis=-1) if schema.channels == 1 else images
    for layer in _preprocessing(files, *schema.input_shape[:2]):
        images = layer(images)
    # Taken apart, a convolutional network loads without keras-hub, and a transformer not at all.
    is_whole = len(backbone.output.shape) == 3
    given = keras.Input(images.shape[1:]) if is_whole else backbone.input
    outputs = keras.Model(given, backbone(given) if is_whole else backbone.output, name=BASE)(
        images
    )
    # A transformer sums up an image in its first token.
    pooled = outputs[:, 0] if is_whole else ops.mean(outputs, axis=(1, 2))
    return inputs, _normalized(pooled, schema, files), pooled.shape[1]


def _preprocessing(files: ModelFiles, height: int, width: int) -> list[Any]:
    """Return the layers that resize and scale pixels from 0 to 1, as the model is evaluated."""
    if timm := files.settings(CONFIG).get("pretrained_cfg"):
        crop, mean, std = timm["input_size"][1:], timm["mean"], timm["std"]
        side, method = math.floor(min(crop) / timm.get("crop_pct", 1)), timm["interpolation"]
        size = [side * each // min(height, width) for each in (height, width)]
    else:
        own = files.settings("preprocessor_config.json")
        side, mean, std = own["size"], own["image_mean"], own["image_std"]
        size = crop = [side["height"], side["width"]] if isinstance(side, dict) else [side, side]
        method = "bicubic" if own.get("resample") == 3 else "bilinear"
    return [
        layers.Resizing(*size, interpolation=method, antialias=True),
        layers.CenterCrop(*crop),
        layers.ReLU(max_value=1.0),
        layers.Rescaling([1 / s for s in std], [-m / s for m, s in zip(mean, std, strict=True)]),
    ]

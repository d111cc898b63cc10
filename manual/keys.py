"""The reference page of the config keys."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from fedpace.common.config import Config
from fedpace.common.config.fleet import Device
from manual.api import attribute_docs
from manual.markdown import code, page_of, table

OPENING = """```sh
fedpace run [CONFIG.toml] [KEY=VALUE ...] -o RUN
```

```toml
rounds = 100
data.path = "data/femnist"

[algorithm]
name = "fedprox"
mu = 0.1
```

`KEY=VALUE` overrides the file, and `KEY=`, or `""` in a file, restores a default. A path in a file
is relative to that file, and one on the command line to the working folder. Tables and lists nest
at most 20 deep. A key that would have no effect is an error."""
SEE = {
    "data": "[Preparing data](../how-to/prepare-data.md)",
    "model": "[Models](models.md) and [Your own model](../how-to/own-model.md)",
    "algorithm": "[Algorithms](algorithms.md), [Asynchronous training](asynchronous.md) and "
    "[Personal models](../how-to/personal.md)",
    "train": "[A user's step](algorithms.md#a-users-step), "
    "[A custom local loss](../how-to/objectives.md), [client parts](../how-to/client-parts.md), "
    "[planners](../how-to/planners.md) "
    "and [GPUs](../how-to/gpu.md)",
    "selection": "[Client selection](selection.md)",
    "stragglers": "[Stragglers](algorithms.md#stragglers)",
    "submodel": "[Sub-models](../how-to/submodels.md)",
    "faults": "[Faulty users](algorithms.md#robust-aggregates)",
    "fleet": "[Fleets](../how-to/fleets.md)",
    "privacy": "[Differential privacy](../how-to/privacy.md) and "
    "[Secure aggregation](../how-to/secure-aggregation.md)",
    "compression": "[Compression](../how-to/fleets.md#compression)",
    "eval": "[Scores](scores.md)",
    "measure": "[rounds.csv](runs.md#roundscsv)",
    "stop": "[A budget of time](../how-to/fleets.md#a-budget-of-time)",
    "nodes": "[Clusters](../how-to/clusters.md)",
    "log": "[TensorBoard](runs.md#tensorboard)",
}
BOUNDS = {
    "minimum": "from",
    "exclusiveMinimum": "above",
    "maximum": "up to",
    "exclusiveMaximum": "below",
    "multipleOf": "in steps of",
}
# Larger bounds only guard against overflow.
LARGEST_SHOWN = 10**4
KINDS = {
    "integer": "an integer",
    "number": "a number",
    "string": "text",
    "boolean": "`true` or `false`",
    "array": "a list",
    "object": "a number or text",
}


def page() -> str:
    """Return the page as Markdown."""
    defaults = Config()
    blocks = [OPENING, _table("", Config, defaults.model_dump())]
    for name, section in defaults:
        if isinstance(section, BaseModel):
            keys = _table(f"{name}.", type(section), section.model_dump())
            blocks += f"## {name}", f"See {SEE[name]}.", keys
    device = Device(step_rate=1).model_dump(exclude={"step_rate"})
    needed = "Each of `fleet.devices`, and each row of `fleet.file`, needs a `step_rate`."
    return page_of("Config keys", [*blocks, "## A device", needed, _table("", Device, device)])


def _table(prefix: str, section: type[BaseModel], defaults: dict[str, Any]) -> str:
    schemas = section.model_json_schema()["properties"]
    rows = (
        (
            code(prefix + key + ".NAME" * key.endswith("options")),
            " or ".join(dict.fromkeys(_accepted_values(schemas[key]))),
            code(defaults.get(key)),
            text,
        )
        for key, text in attribute_docs(section).items()
        if key in schemas and "$ref" not in schemas[key]
    )
    return table(("key", "takes", "default", "meaning"), rows)


def _accepted_values(schema: dict[str, Any]) -> Iterator[str]:
    for option in schema.get("anyOf", [schema]):
        if "enum" in option or "const" in option:
            yield ", ".join(map(code, option.get("enum") or [option["const"]]))
        elif option["type"] != "null":
            bounds = [
                f"{word} {option[name]:,g}"
                for name, word in BOUNDS.items()
                if option.get(name, LARGEST_SHOWN + 1) <= LARGEST_SHOWN
            ]
            yield f"{KINDS[option['type']]} {', '.join(bounds)}".strip()

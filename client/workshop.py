"""The engines of this process. Simulated nodes share their processes, so no node owns one."""

import threading
from collections.abc import Callable

from client.batches import Stock
from client.engines.interface import Engine, EngineMaker
from client.warmup import WarmEngine, warm_up
from common.data.schema import Schema
from common.errors import InputError
from common.model.weights import Weights
from common.objective import ObjectiveFile
from common.protocol.models import ModelUse

_warm: dict[object, WarmEngine] = {}
# Only the latest, since each holds a copy of most of a model.
_refrozen: dict[object, Engine] = {}
# Likewise, as each may fill much of a device.
_stocks: dict[object, Stock | None] = {}
_lock = threading.Lock()


def warm_engine(
    make: EngineMaker,
    use: ModelUse,
    schema: Schema,
    allowed: Callable[[], tuple[str, ObjectiveFile | None]],
) -> WarmEngine:
    key = make, use.id, use.engine, use.objective, use.imports_sha256, schema
    with _lock:
        if key not in _warm:
            name, objective = allowed()
            _warm[key] = warm_up(make, name, schema, use.engine, objective)
        return _warm[key]


def with_frozen(engine: Engine, sha256: str | None, arrays: Weights) -> Engine:
    """The arrays are needed only the first time."""
    if sha256 == engine.frozen_sha256:
        return engine
    with _lock:
        if (engine, sha256) not in _refrozen:
            if not (arrays and sha256):
                raise InputError("The node lacks the frozen weights of the server's model.")
            _refrozen.clear()
            _refrozen[engine, sha256] = engine.with_frozen(arrays, sha256)
        return _refrozen[engine, sha256]


def stock(key: object, make: Callable[[], Stock | None]) -> Stock | None:
    with _lock:
        if key not in _stocks:
            _stocks.clear()
            _stocks[key] = make()
        return _stocks[key]

"""The default data: the FedProx paper's Synthetic(1,1), from a fixed seed, held in memory."""

from io import BytesIO
from itertools import chain
from typing import IO

from fedpace.common.data.dataset import Dataset
from fedpace.data_prep.layouts import in_blocks
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.sources import synthetic
from fedpace.data_prep.writer import write_files


def builtin_dataset() -> Dataset:
    """Generate the default dataset in memory."""
    source = synthetic.fedprox(PrepareOptions.model_validate({}))
    schema = source.encoder.schema(10)
    files: list[IO[bytes]] = [BytesIO(), BytesIO()]
    blocks = in_blocks(chain.from_iterable(source.shards))
    write_files(files, schema.kind, "users", blocks, lambda: (schema, {}))
    return Dataset("the built-in Synthetic(1,1)", *files)

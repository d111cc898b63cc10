"""public/: the files of a private run that its guarantee covers, and so may be published."""

import json
import shutil
from functools import partial
from pathlib import Path

from fedpace.common.data import schema_file
from fedpace.common.data.schema import Schema
from fedpace.common.files import write_atomically
from fedpace.server.storage.run_record import PrivacyRecord, RunRecord

FOLDER_NAME, FILE_NAME, FORMAT = "public", "guarantee.json", 1


def write(
    run: Path, record: RunRecord, spent: PrivacyRecord, model_file: str, schema: Schema
) -> None:
    """Put the model and that schema there, with the guarantee, if the run has a proven one."""
    if spent.epsilon is None or spent.noise == "seeded" or record.privacy_unverified:
        return
    (folder := run / FOLDER_NAME).mkdir(exist_ok=True)
    write_atomically(folder / model_file, partial(shutil.copyfile, run / model_file))
    schema_file.write_schema(folder, schema)
    facts = {"format": FORMAT, "unit": record.config.privacy.unit}
    facts |= spent.model_dump(include={"epsilon", "delta", "relation", "sampling"})
    write_atomically(folder / FILE_NAME, f"{json.dumps(facts, indent=2)}\n".encode())


def remove(run: Path, model_files: tuple[str, ...]) -> None:
    """Delete what `write` wrote, for a run that goes on."""
    for name in (FILE_NAME, schema_file.FILE_NAME, *model_files):
        (run / FOLDER_NAME / name).unlink(missing_ok=True)

"""Leaving out the datasets whose sources a user must bring, and has not."""

from dataclasses import replace
from pathlib import Path

from fedpace.common.errors import InputError
from fedpace.data_prep.sources import NAMES
from fedpace.studies.design import Design


def without_missing(design: Design) -> tuple[Design, list[str]]:
    """Also says what each needs. Raises if that leaves none, or if they were asked for by name."""
    needs = {}
    for name in design.grid.get("dataset") or design.datasets or [""]:
        settings = design.shared | design.datasets.get(name, {})
        source, what = settings.get("prepare.source"), settings.get("study.needs")
        if what and source and source not in NAMES and not Path(source).exists():
            key = f"datasets.{name}.prepare.source" if name else "prepare.source"
            needs[name] = f"needs {what}, and {source} does not exist. Give {key}=FOLDER."
    kept = [name for name in design.datasets if name not in needs]
    for name, need in [] if kept and "dataset" not in design.grid else needs.items():
        raise InputError(f"{f'The dataset {name}' if name else 'The study'} {need}")
    left_out = [f"The dataset {name} is left out. It {need}" for name, need in needs.items()]
    return replace(design, grid={"dataset": kept} | design.grid) if needs else design, left_out

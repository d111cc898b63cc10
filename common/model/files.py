"""The files in which a run leaves its model, and from which another may start."""

from pathlib import Path

from common.errors import InputError

MODEL_FILE = "model.keras"
# For a model that Keras cannot describe, such as a subclass without get_config.
WEIGHTS_FILE = "model.weights.h5"


def saved_model(run: Path) -> Path:
    return run / (WEIGHTS_FILE if (run / WEIGHTS_FILE).exists() else MODEL_FILE)


def weights_file(given: str) -> Path:
    """The file that model.weights stands for."""
    path = Path(given)
    if path.is_dir():
        if not saved_model(path).exists():
            raise InputError(f"model.weights: {path} is not the folder of a finished run.")
        return saved_model(path)
    if not path.exists():
        raise InputError(f"model.weights: there is no {path}.")
    if not path.name.endswith((".keras", ".weights.h5")):
        raise InputError(
            f"model.weights takes a .keras file, a .weights.h5 file or a run folder, not {path}. "
            "Load any other kind of file in the function that builds the model."
        )
    return path

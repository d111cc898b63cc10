"""The peers' environments. Creating them is the only step that needs the network."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "speed"
INSTALL_SECONDS = 1800

# PyPI's torch for Linux is the CUDA build. pfl needs a Python older than 3.13.
PYTORCH = "python=3.11", "pytorch=2.13.0=cpu_mkl*", "numpy=2.4.6"
PFL_REQUIREMENTS = Path(__file__).with_name("peers") / "pfl-requirements.txt"


def program(environment: str, name: str = "python") -> Path:
    return BUILD / environment / "bin" / name


def create(environment: str) -> None:
    """Does nothing if it was made from the same pins."""
    make, pins = {
        "pfl": (_make_pfl, f"{PYTORCH}\n{PFL_REQUIREMENTS.read_text()}"),
        "flower": (_make_flower, _flower_pins()),
    }[environment]
    folder = BUILD / environment
    stamp = folder / "pins.txt"
    if stamp.exists() and stamp.read_text() == pins:
        return
    print(f"Creating the environment for {environment}.", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    make(folder)
    stamp.write_text(pins)


def _make_pfl(folder: Path) -> None:
    if not shutil.which("micromamba"):
        sys.exit("pfl's CPU build of PyTorch comes from conda-forge. Install micromamba.")
    channel = "--override-channels", "--channel", "conda-forge"
    _run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, *PYTORCH)
    _install(folder, "--requirement", PFL_REQUIREMENTS)


def _make_flower(folder: Path) -> None:
    _run(sys.executable, "-m", "venv", "--without-pip", folder)
    _install(folder, "--constraint", ROOT / "constraints.txt", *_flower_pins().splitlines())


def _flower_pins() -> str:
    """The versions that fedpace uses, so that no library's release decides the comparison."""
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    # The last is for importing fedpace, whose models Flower's clients build.
    names = "flwr", "tensorflow", "keras", "lazy-loader"
    pins = [line for line in lines if line.split("==")[0] in names]
    return "\n".join(pins).replace("flwr", "flwr[simulation]")


def _install(folder: Path, *arguments: object) -> None:
    # uv comes with Flower. Without bytecode, TensorFlow would take twice as long to import.
    options = "--quiet", "--compile-bytecode", "--python", folder / "bin" / "python"
    _run(sys.executable, "-m", "uv", "pip", "install", *options, *arguments)


def _run(*command: object) -> None:
    words = list(map(str, command))
    if subprocess.run(words, timeout=INSTALL_SECONDS).returncode:
        sys.exit(f"This failed: {' '.join(words)}")

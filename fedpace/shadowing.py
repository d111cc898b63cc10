"""Our inner packages have names that users give to their own files too."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("common", "client", "server", "data_prep")
ROOT = Path(__file__).resolve().parents[1]


def guard_package_names() -> None:
    """In our own command, ours win. In a user's program, say which file is in the way."""
    for name in PACKAGES:
        loaded = sys.modules.get(name)
        spec = loaded.__spec__ if loaded else find_spec(name)
        origin = spec.origin if spec else getattr(loaded, "__file__", None)
        if origin and Path(origin).resolve() == ROOT / name / "__init__.py":
            continue
        if loaded or Path(sys.argv[0]).name not in ("fedpace", "-m"):
            raise ImportError(
                f"{origin or name} hides fedpace's own package {name!r}. "
                "Rename it, or start Python from another folder."
            )
        sys.path.insert(0, str(ROOT))
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), inherited]))

"""Where ``train.py`` and ``conf/`` are, and the ``recomp-train`` command that runs them.

The Hydra plugin imports this module in every Hydra application, so it imports nothing heavy.
"""

from __future__ import annotations

import runpy
from pathlib import Path


def app_dir() -> Path:
    """Return the folder that holds ``train.py`` and ``conf/``.

    A wheel carries both in ``recomp_plugin/app``. A checkout, and so an editable install, has them
    beside the package.
    """
    package = Path(__file__).resolve().parents[1]
    return package / "app" if (package / "app" / "train.py").is_file() else package.parent


def main() -> None:
    """Run ``train.py`` itself, so that the command and the script cannot drift apart."""
    runpy.run_path(str(app_dir() / "train.py"), run_name="__main__")

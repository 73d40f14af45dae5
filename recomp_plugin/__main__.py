"""``python -m recomp_plugin`` is the ``recomp`` command."""

from recomp_plugin.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

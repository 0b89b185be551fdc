"""Runs one of poold's own modules in a child process."""

import sys
from pathlib import Path

import poold

# poold's folder goes after the standard library and before the host's packages, which may be other versions.
_BOOT = (
    "import runpy, sys; "
    'sys.path.insert([p.endswith("-packages") for p in [*sys.path, "-packages"]].index(True), sys.argv.pop(1)); '
    'runpy.run_module(sys.argv.pop(1), run_name="__main__")'
)


def own_module(name: str) -> tuple[str, ...]:
    """The argv that runs a module.

    It works however poold was installed, and never imports from the working directory.
    """
    return sys.executable, "-P", "-c", _BOOT, str(Path(poold.__file__).parent.parent), name

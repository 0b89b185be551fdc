"""One OpenAI-compatible pool of models on a few GPU hosts."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

__version__ = "0.1.0"


class _OldNameFinder:
    """Lets the names of earlier releases import. `poold.compat` has the table."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("poold.") or name.count(".") < 2 or name.startswith("poold.compat."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and name.startswith("poold.engines.fake_server"):
            # The fake server must start without importing the rest of poold.
            return spec
        from poold.compat.importer import with_old_names

        return with_old_names(name, spec)


sys.meta_path.insert(0, _OldNameFinder)

"""Serves the old names of `table.MOVED`, each with a `DeprecationWarning`."""

import importlib
import importlib.util
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

from poold.compat.table import MOVED

_MODULES = {"poold." + old.partition(":")[0] for old in MOVED}
_unpatched: dict[tuple[ModuleType, str], object] = {}


def with_old_names(name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
    """`spec` is that of the real module, or None if the module is gone."""
    if name not in _MODULES:
        return spec
    if spec is None:
        return ModuleSpec(name, _MovedLoader(name))  # type: ignore[arg-type]
    spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
    return spec


def _warn(old: str, new: str) -> None:
    message = f"{old} is deprecated. It is now {new}.".replace(":", ".")
    warnings.warn(message, DeprecationWarning, stacklevel=3)


def _find(path: str) -> tuple[ModuleType, str]:
    module, _, name = path.partition(":")
    return importlib.import_module(f"poold.{module}"), name


class _OldModule(ModuleType):
    """A module that forwards the names which it has lost. Assignments are forwarded too, for tests that patch."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" and self._key in MOVED and not hasattr(self, "__path__"):
            listed = [old.partition(":")[2] for old in MOVED if old.startswith(f"{self._key}:")]
            return [each for each in (*vars(_find(MOVED[self._key])[0]), *listed) if not each.startswith("_")]
        if found := self._lookup(name):
            _warn(f"{self.__name__}.{name}", f"{found[0].__name__}.{found[1]}")
            return getattr(*found)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name not in vars(self) and (found := self._lookup(name)):
            _unpatched.setdefault(found, getattr(*found))
            setattr(*found, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """`mock.patch` undoes its assignment by deleting the name."""
        if (found := self._lookup(name)) and found in _unpatched:
            setattr(*found, _unpatched.pop(found))
        else:
            super().__delattr__(name)

    @property
    def _key(self) -> str:
        return self.__name__.removeprefix("poold.")

    def _lookup(self, name: str) -> tuple[ModuleType, str] | None:
        if new := MOVED.get(f"{self._key}:{name}"):
            return _find(new)
        # A module that has become a package must still be able to import its own submodules.
        is_submodule = PathFinder.find_spec(name, vars(self).get("__path__", []))
        if name.startswith("__") or is_submodule or self._key not in MOVED:
            return None
        module, _ = _find(MOVED[self._key])
        return (module, name) if hasattr(module, name) else None


class _OldAttribute:
    """Forwards to another attribute of the same object or, if `new` names a module, to a function there."""

    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new

    def __get__(self, instance: object, owner: type) -> Any:
        if ":" in self._new:
            _warn(f"{owner.__name__}.{self._old}", f"poold.{self._new}")
            return getattr(*_find(self._new)).__get__(instance, owner)
        if instance is None and not hasattr(owner, self._new):
            return self
        _warn(f"{owner.__name__}.{self._old}", self._new)
        return getattr(owner if instance is None else instance, self._new)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._new, value)


class _MovedLoader:
    def __init__(self, name: str) -> None:
        self._new = "poold." + MOVED[name.removeprefix("poold.")]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        _warn(module.__name__, self._new)

    def get_code(self, _: str) -> CodeType:
        """For `python -m`. A poold that was upgraded while it ran still starts its child processes by old names."""
        return compile(f"import runpy; runpy.run_module({self._new!r}, run_name='__main__')", __file__, "exec")


class _PatchingLoader:
    """Loads a real module, and then adds its old names."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for old, new in MOVED.items():
            key, _, name = old.partition(":")
            if f"poold.{key}" != module.__name__:
                continue
            owner, _, attribute = name.partition(".")
            if attribute:
                setattr(getattr(module, owner), attribute, _OldAttribute(attribute, new))
            else:
                module.__class__ = _OldModule

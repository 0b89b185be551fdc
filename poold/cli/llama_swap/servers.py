"""Turns the keys that say how a model's server is run into the fields of a spec."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from poold.cli.llama_swap.source import Macros, items, text
from poold.domain import codec
from poold.domain.checks import shown
from poold.domain.errors import PoolError, invalid
from poold.engines.registry import ENGINES
from poold.engines.rules import NativeCommand
from poold.models.spec import ModelSpec
from poold.sizing.sizer import UNKNOWN_MODEL_FRACTION

Note = Callable[[str], None]

PORT = "{port}"
_THIS_HOST = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_GPUS = "CUDA_VISIBLE_DEVICES"


class ServerImport:
    """Removes the keys that it carries over from `entry`."""

    def __init__(self, entry: dict[str, Any], macros: Macros, at: str, folder: Path, note: Note) -> None:
        self.runtime: tuple[str, dict[str, Any]] | None = None
        """The engine of a native spec, and the runtime that it needs."""
        self._folder = folder
        self._note = note
        self._argv = macros.words(entry.pop("cmd", None), f"{at}.cmd")
        self._stop = macros.words(entry.pop("cmdStop", None), f"{at}.cmdStop")
        self._proxy, self._health, self._served_name = (
            text(macros.expand(entry.pop(key, None), f"{at}.{key}")).strip()
            for key in ("proxy", "checkEndpoint", "useModelName")
        )
        self._env = self._read_env(macros.expand(entry.pop("env", None), f"{at}.env"))
        if not self._argv and (not self._proxy or PORT in self._proxy):
            raise invalid(f"{at} has no cmd.")

    def fields(self) -> dict[str, Any]:
        proxy = re.match(r"(?:\w+://)?(\[.*\]|[^:/]*)(?::([^/]*))?(.*)", self._proxy)
        assert proxy
        host, port, path = proxy[1].strip("[]"), proxy[2], proxy[3].strip("/")
        if self._proxy and port != PORT and (host not in _THIS_HOST or not self._argv):
            self._note("It becomes a remote model, since its proxy is not started here. Its cmd is not run.")
            return {"engine": "remote", "url": base_url(self._proxy), "served_name": self._served_name}
        gpus = self._env.pop(_GPUS, None)
        placed = {"env": self._env} | ({"gpu_id": gpus} if gpus not in (None, "", "-1") else {})
        if native := self._native(uses_gpus=gpus not in ("", "-1")):
            return native | placed
        if path:
            self._note(f"The path in its proxy, {shown(path)}, is not carried over.")
        return self._command(port, uses_gpus=gpus not in ("", "-1")) | placed

    def _read_env(self, given: Any) -> dict[str, str]:
        lines = [f"{name}={text(value)}" for name, value in given.items()] if isinstance(given, dict) else items(given)
        # Behind `env`, a choice of GPUs would escape the ledger.
        while len(self._argv) > 2 and Path(self._argv[0]).name == "env" and re.match(r"\w+=", self._argv[1]):
            lines.append(self._argv.pop(1))
            if "=" not in self._argv[1] and not self._argv[1].startswith("-"):
                del self._argv[0]
        env = {}
        for place, line in enumerate(lines, 1):
            if found := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", text(line), re.ASCII | re.DOTALL):
                env[found[1]] = found[2]
            else:
                self._note(f"Item {place} of env is not NAME=VALUE, and is not carried over.")
        return env

    def _native(self, *, uses_gpus: bool) -> dict[str, Any] | None:
        found = ((name, engine.native_command(self._argv)) for name, engine in ENGINES.items())
        name, native = next(((name, native) for name, native in found if native), ("", None))
        if native is None:
            return None
        if doubt := self._doubt(name, native, uses_gpus=uses_gpus):
            self._note(f"It stays a command, and so is neither sized nor put to sleep, since {doubt}.")
            return None
        for flag in (*native.dropped, *(["cmdStop"] if self._stop else [])):
            self._note(f"{flag} is not carried over, since poold itself guards and stops this server.")
        runtime = {
            key: self._rooted(value) if key == "python" else [self._rooted(value[0])]
            for key, value in native.runtime.items()
        }
        self.runtime = name, runtime
        path = native.fields.get("model_path")
        return {"engine": name} | native.fields | ({"model_path": self._rooted(path, is_file=True)} if path else {})

    def _doubt(self, engine: str, native: NativeCommand, *, uses_gpus: bool) -> str | None:
        if not uses_gpus:
            return f"{_GPUS} hides all GPUs from it"
        if PORT in str([native.fields, self._env]):
            return "it uses its port in a further place"
        path = {"model_path": "/model"} if "model_path" in native.fields else {}
        try:
            codec.read_strictly({"alias": "model", "engine": engine} | native.fields | path, ModelSpec)
        except PoolError as error:
            return f"a native spec would be refused ({error.message.rstrip('.')})"
        return None

    def _command(self, fixed_port: str | None, *, uses_gpus: bool) -> dict[str, Any]:
        argv, stop = ([self._rooted(words[0]), *words[1:]] if words else [] for words in (self._argv, self._stop))
        if fixed_port and PORT not in str([argv, self._env]):
            argv = self._with_free_port(argv, fixed_port)
        if PORT not in str([argv, self._env]):
            self._note(f"Its command names no port. Make the server listen on {PORT}, which is also in $PORT.")
        if Path(argv[0]).name in ("docker", "podman"):
            lacking = "" if stop else " It needs a stop_command, or else poold cannot reach or stop its container."
            self._note(
                f"It runs {Path(argv[0]).name} itself. Set gpu_id to the GPUs that it uses, or use image.{lacking}"
            )
        memory = {"gpu_memory_utilization": UNKNOWN_MODEL_FRACTION} if uses_gpus else {"memory_gib": 0}
        fields = {"engine": "command", "command": argv, "stop_command": stop, "served_name": self._served_name} | memory
        return fields | (
            {"health_path": "" if self._health == "none" else "/" + self._health.lstrip("/")} if self._health else {}
        )

    def _with_free_port(self, argv: list[str], port: str) -> list[str]:
        """poold chooses each server's port, so that no two collide."""
        number = rf"(?<![^=:]){re.escape(port)}"
        # Of a container's ports, only the host's may change.
        published = [re.sub(rf"{number}(?=:\d+(/tcp)?$)", PORT, word) for word in argv]
        if published != argv:
            return published
        self._env.update({name: re.sub(rf"{number}$", PORT, value) for name, value in self._env.items()})
        places = [at for at, word in enumerate(argv) if re.search(rf"{number}$", word)]
        # Another flag's value may be the same number.
        named = [at for at in places if re.search(r"(?i)port|listen|bind|addr|^-p ", f"{argv[at - 1]} {argv[at]}")]
        return [re.sub(rf"{number}$", PORT, word) if at in (named or places) else word for at, word in enumerate(argv)]

    def _rooted(self, path: str, *, is_file: bool = False) -> str:
        """llama-swap takes a relative path from its working folder, which is most often that of its config."""
        if path.startswith(("/", "~")) or not (is_file or "/" in path):
            return path
        self._note(f"The relative path {shown(path)} is taken to start at {self._folder}.")
        return str(self._folder / path)


def base_url(proxy: str) -> str:
    """llama-swap appends the whole path of a request."""
    url = proxy.rstrip("/")
    return url if url.endswith("/v1") else f"{url}/v1"

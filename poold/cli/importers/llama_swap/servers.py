"""Turns the keys that say how a model's server is run into the fields of a spec."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from poold.cli.importers.draft import Note, refusal
from poold.cli.importers.llama_swap.macros import Macros
from poold.cli.importers.yaml_file import items, text
from poold.domain.checks import shown
from poold.domain.errors import invalid
from poold.engines.registry import ENGINES
from poold.engines.rules import NativeCommand
from poold.models.spec import ModelSpec
from poold.sizing.sizer import UNKNOWN_MODEL_FRACTION

PORT = "{port}"
_LOOPBACK = "127.0.0.1"
_REACHED = ("", "localhost", _LOOPBACK, "0.0.0.0")
_OTHER_LOOPBACK = re.compile(r"127(\.\d+){3}|::1?")
_WRAPPERS = ("env", "nice", "ionice", "chrt", "taskset", "numactl", "stdbuf", "nohup", "prlimit")
_BEFORE_A_PORT = re.compile(r"""(?i)((port|listen|bind|addr)[\w-]*|(?<!\w)-p)[\0\s="']+$|:$""")
_GPUS = "CUDA_VISIBLE_DEVICES"


class ServerImport:
    """Removes the keys that it carries over from `entry`."""

    def __init__(self, entry: dict[str, Any], macros: Macros, at: str, folder: Path, note: Note) -> None:
        self.runtime: tuple[str, dict[str, Any]] | None = None
        """The engine of a native spec, and the runtime that it needs."""
        self._folder = folder
        self._note = note
        self._argv = macros.words(entry.pop("cmd", None), f"{at}.cmd", note)
        self._stop = macros.words(entry.pop("cmdStop", None), f"{at}.cmdStop", note)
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
        is_local = host in _REACHED or _OTHER_LOOPBACK.fullmatch(host)
        if self._proxy and port != PORT and not (is_local and self._argv):
            self._note("It becomes a remote model, since its proxy is not started here. Its cmd is not run.")
            return {"engine": "remote", "url": base_url(self._proxy), "served_name": self._served_name}
        if host not in _REACHED or self._proxy.startswith("https:"):
            where = f"poold reaches its servers at http://{_LOOPBACK}, so the server must listen there"
            self._note(f"The address in its proxy, {shown(self._proxy)}, is not carried over: {where}.")
        gpus = self._env.pop(_GPUS, None)
        uses_gpus = gpus not in ("", "-1")
        placed = {"env": self._env} | ({"gpu_id": gpus} if gpus and uses_gpus else {})
        if native := self._native(uses_gpus=uses_gpus):
            return native | placed
        if path:
            self._note(f"The path in its proxy, {shown(path)}, is not carried over.")
        return self._command(port, uses_gpus=uses_gpus) | placed

    def _read_env(self, given: Any) -> dict[str, str]:
        lines = [f"{name}={text(value)}" for name, value in given.items()] if isinstance(given, dict) else items(given)
        # Behind `env`, a choice of GPUs would escape the ledger.
        argv = self._argv
        at = next((at for at, word in enumerate(argv) if Path(word).name == "env" and self._wraps(at + 1)), len(argv))
        while len(argv) > at + 2 and Path(argv[at]).name == "env" and re.match(r"\w+=", argv[at + 1]):
            lines.append(argv.pop(at + 1))
            if "=" not in argv[at + 1] and not argv[at + 1].startswith("-"):
                del argv[at]
        env = {}
        for place, line in enumerate(lines, 1):
            if found := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", text(line), re.ASCII | re.DOTALL):
                env[found[1]] = found[2]
            else:
                self._note(f"Item {place} of env is not NAME=VALUE, and is not carried over.")
        return env

    def _wraps(self, end: int) -> bool:
        """Whether the words before `end` only change how the rest of the command runs, as `nice -n 5` does."""
        words = self._argv[:end]
        return all(Path(word).name in _WRAPPERS or re.match(r"-|[\d,-]+$|0x|\w+=|all$", word) for word in words)

    def _native(self, *, uses_gpus: bool) -> dict[str, Any] | None:
        found = (
            (self._argv[:start], name, native)
            for start in takewhile(self._wraps, range(len(self._argv)))
            for name, engine in ENGINES.items()
            if (native := engine.native_command(self._argv[start:]))
        )
        if (first := next(found, None)) is None:
            return None
        wrapper, name, native = first
        if doubt := self._doubt(name, native, wrapper, uses_gpus=uses_gpus):
            self._note(f"It stays a command, and so is neither sized nor put to sleep, since {doubt}.")
            return None
        for flag in (*native.dropped, *(["cmdStop"] if self._stop else [])):
            self._note(f"{flag} is not carried over, since poold itself guards and stops this server.")
        if native.unsized:
            fix = "Set memory_gib to what it really takes of each GPU, and max_model_len"
            self._note(f"{', '.join(native.unsized)} keeps a part of it in RAM, which poold's sizing ignores. {fix}.")
        runtime = {
            key: self._rooted(value) if key == "python" else [self._rooted(value[0])]
            for key, value in native.runtime.items()
        }
        if wrapper:
            runtime["command"] = [*wrapper, self._rooted(self._argv[len(wrapper)])]
        self.runtime = name, runtime
        path = native.fields.get("model_path")
        return {"engine": name} | native.fields | ({"model_path": self._rooted(path, is_file=True)} if path else {})

    def _doubt(self, engine: str, native: NativeCommand, wrapper: list[str], *, uses_gpus: bool) -> str | None:
        if not uses_gpus:
            return f"{_GPUS} hides all GPUs from it"
        if PORT in str([native.fields, self._env]):
            return "it uses its port in a further place"
        if wrapper and engine != "llamacpp":
            return f"it is started through {shown(wrapper[0])}"
        path = {"model_path": "/model"} if "model_path" in native.fields else {}
        problem = refusal({"alias": "model", "engine": engine} | native.fields | path, ModelSpec)
        return problem and f"a native spec would be refused ({problem.rstrip('.')})"

    def _command(self, fixed_port: str | None, *, uses_gpus: bool) -> dict[str, Any]:
        argv, stop = ([self._rooted(words[0]), *words[1:]] if words else [] for words in (self._argv, self._stop))
        if fixed_port and PORT not in str([argv, self._env]):
            argv, stop = _with_free_port(argv, fixed_port), _with_free_port(stop, fixed_port)
            if not re.search(rf"{PORT}:\d", str(argv)):
                self._env.update({name: _with_free_port([value], fixed_port)[0] for name, value in self._env.items()})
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

    def _rooted(self, path: str, *, is_file: bool = False) -> str:
        """llama-swap takes a relative path from its working folder, which is most often that of its config."""
        if path.startswith(("/", "~")) or "\\" in path or not (is_file or "/" in path):
            return path
        self._note(f"The relative path {shown(path)} is taken to start at {self._folder}.")
        return str(self._folder / path)


def _with_free_port(words: list[str], port: str) -> list[str]:
    """poold chooses each server's port, so that no two collide. A word may be a whole line for a shell."""
    line = "\0".join(words)
    places = list(re.finditer(rf"""(?<![^\0\s=:"']){re.escape(port)}(?![^\0\s:/"';&|)])""", line))
    # Of a container's ports, only the host's may change. And another flag's value may be the same number.
    published = [each for each in places if re.match(r":\d", line[each.end() :])]
    named = [each for each in places if _BEFORE_A_PORT.search(line[: each.start()])]
    for each in reversed(published or named or places):
        line = line[: each.start()] + PORT + line[each.end() :]
    return line.split("\0") if words else []


def base_url(proxy: str) -> str:
    """llama-swap appends the whole path of a request."""
    url = proxy.rstrip("/")
    return url if url.endswith("/v1") else f"{url}/v1"

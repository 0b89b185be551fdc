"""Builds the tables of a poold config, and the notes on what they lack."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from poold.cli.llama_swap.servers import PORT, Note, ServerImport, base_url
from poold.cli.llama_swap.source import Macros, items, read_yaml, table, text
from poold.config.schema import RouterConfig
from poold.domain import codec
from poold.domain.checks import MAX_NAME_LENGTH, is_name, shown
from poold.domain.errors import PoolError, invalid
from poold.domain.splits import Split
from poold.models.spec import ModelSpec

_BY_MEMORY = "poold keeps as many models awake as the memory holds. Give commands their real memory_gib to share a GPU"
_WHY_NOT = {
    "matrix": _BY_MEMORY,
    "startPort": "poold takes ports from engine_ports under [worker]",
    "sendLoadingState": "poold sends keep-alives while a model loads",
    "includeAliasesInList": "poold always lists aliases",
    "unlisted": "poold lists every model that a key may use",
    "filters.stripParams": "poold removes nothing from a request. Fix their values in overrides",
}
_ESSENTIAL = ("engine", "command", "url", "model_name", "model_path", "memory_gib", "gpu_memory_utilization")
_LOG_LEVELS = {"debug": "debug", "info": "info", "warn": "warning", "error": "error"}
_SHORTEST_START_S = 15


class LlamaSwapImport:
    def __init__(self, file: Path, environ: Mapping[str, str]) -> None:
        self.tables: dict[str, dict[str, Any]] = {
            name: {} for name in ("router", "worker", "log", "vllm", "llamacpp", "models", "splits")
        }
        self.notes: list[str] = []
        self._folder = file.absolute().parent
        self._source = read_yaml(file)
        self._macros = Macros(table(self._source.pop("macros", None), "macros"), environ)
        self._aliases: dict[str, str] = {}
        """The model for each of llama-swap's names."""
        self._taken: set[str] = set()
        self._runtimes: dict[str, list[dict[str, Any]]] = {}

    def run(self) -> None:
        source = self._source
        entries, global_ttl = table(source.pop("models", None), "models"), source.pop("globalTTL", None)
        self._aliases = {name: self._claim(name, self._noting(f"models.{name}"), must=True) for name in entries}
        for name, entry in entries.items():
            self._add_model(name, table(entry, f"models.{name}"), global_ttl)
        for name, entry in table(source.pop("peers", None), "peers").items():
            self._add_peer(name, table(entry, f"peers.{name}"))
        for name, entry in table(source.pop("groups", None), "groups").items():
            self._add_group(f"groups.{name}", table(entry, f"groups.{name}"))
        self._add_hooks(table(source.pop("hooks", None), "hooks"))
        self._add_settings()
        self._note_rest(source, self.notes.append)

    def _add_model(self, name: str, entry: dict[str, Any], global_ttl: Any) -> None:
        alias, at = self._aliases[name], f"models.{name}"
        own = table(entry.pop("macros", None), f"{at}.macros")
        macros, note = self._macros.beside(own | {"MODEL_ID": name, "PORT": PORT, "PID": "{pid}"}), self._noting(at)
        server = ServerImport(entry, macros, at, self._folder, note)
        fields = server.fields()
        if server.runtime:
            fields["runtime"] = self._runtime_name(*server.runtime)
        elif alias != name:
            fields["served_name"] = fields["served_name"] or name

        def take(key: str) -> Any:
            return macros.expand(entry.pop(key, None), f"{at}.{key}")

        fields["description"] = ": ".join(filter(None, (text(take("name")), text(take("description")))))
        fields["capacity"] = take("concurrencyLimit") or None
        ttl = global_ttl if (ttl := take("ttl")) in (None, -1) else ttl
        if fields["engine"] != "remote":
            fields |= {"min_replicas": 0, "sleep": None if ttl is None else {"unload_after_s": ttl}}
        filters = table(take("filters"), f"{at}.filters")
        variants = table(filters.pop("setParamsByID", None), f"{at}.filters.setParamsByID")
        base = table(variants.pop(name, None), f"{at}.filters.setParamsByID.{name}")
        fields |= self._presets(table(filters.pop("setParams", None), f"{at}.filters.setParams") | base, note)
        further = [text(each.get("id") if isinstance(each, dict) else each) for each in items(take("aliases"))]
        self._aliases = dict.fromkeys([*further, *variants], alias) | self._aliases
        fields["aliases"] = [
            claimed for each in further if each not in variants and (claimed := self._claim(each, note))
        ]
        self._put_model(alias, fields, note)
        for variant, parameters in variants.items():
            parameters = table(parameters, f"{at}.filters.setParamsByID.{variant}")
            if inherited := sorted(base.keys() - parameters.keys()):
                note(f"{shown(variant)} now also gets {', '.join(inherited)}, which only the model's own name did.")
            if alias in self.tables["models"] and (split := self._claim(variant, note)):
                self.tables["splits"][split] = {"targets": {alias: 1}} | _given(self._presets(parameters, note))
        self._note_rest(entry | {f"filters.{key}": value for key, value in filters.items()}, note)

    def _add_peer(self, name: str, entry: dict[str, Any]) -> None:
        note, entry = self._noting(f"peers.{name}"), self._macros.expand(entry, f"peers.{name}")
        filters = table(entry.pop("filters", None), f"peers.{name}.filters")
        fields = {
            "engine": "remote",
            "url": base_url(text(entry.pop("proxy", None))),
            "api_key": text(entry.pop("apiKey", None)),
        }
        fields |= self._presets(table(filters.pop("setParams", None), f"peers.{name}.filters.setParams"), note)
        for model in map(text, items(entry.pop("models", None))):
            alias = self._claim(f"{name}/{model}" if model in self._taken else model, note, must=True)
            if model != alias and model in self._taken:
                note(f"{shown(model)} is taken, so this peer's is named {alias!r}.")
            self._put_model(alias, fields | {"served_name": model if model != alias else None}, note)
        self._note_rest(entry | {f"filters.{key}": value for key, value in filters.items()}, note)

    def _add_group(self, at: str, entry: dict[str, Any]) -> None:
        note = self._noting(at)
        members, is_persistent = self._models_named(entry.pop("members", None), note), entry.pop("persistent", False)
        for alias, fields in members.items() if is_persistent is True else ():
            if fields.get("command") and not (fields.get("gpu_id") or "memory_gib" in fields):
                fields["priority"] = 1
                note(f"{alias!r} would block a whole GPU, so it only gets a priority. Size it, and set always_on.")
            else:
                fields |= {"always_on": True, "min_replicas": 1}
        note(f"swap and exclusive are not carried over: {_BY_MEMORY}.")
        self._note_rest({key: value for key, value in entry.items() if key not in ("swap", "exclusive")}, note)

    def _add_hooks(self, hooks: dict[str, Any]) -> None:
        note, on_startup = self._noting("hooks"), table(hooks.pop("on_startup", None), "hooks.on_startup")
        for fields in self._models_named(on_startup.pop("preload", None), note).values():
            fields["min_replicas"] = 1
        self._note_rest(hooks | on_startup, note)

    def _add_settings(self) -> None:
        source = self._source
        if keys := [text(each).strip() for each in items(self._macros.expand(source.pop("apiKeys", None), "apiKeys"))]:
            try:
                codec.read_strictly({"api_keys": keys}, RouterConfig)
            except PoolError:
                # Without its keys, the pool would be open to all.
                raise invalid("Each of apiKeys must be ASCII text without spaces, and not empty.") from None
            self.tables["router"]["api_keys"] = keys
        if type(timeout_s := source.get("healthCheckTimeout")) in (int, float):
            self.tables["worker"]["start_timeout_s"] = min(max(timeout_s or 0, _SHORTEST_START_S), 10**6)
            del source["healthCheckTimeout"]
        if text(source.get("logLevel")).lower() in _LOG_LEVELS:
            self.tables["log"]["level"] = _LOG_LEVELS[text(source.pop("logLevel")).lower()]

    def _put_model(self, alias: str, fields: dict[str, Any], note: Note) -> None:
        """A field that poold would refuse is left out, and named."""
        fields = _given(fields)
        kept = {name: value for name, value in fields.items() if name in _ESSENTIAL}
        if problem := _refusal({"alias": alias} | kept, ModelSpec):
            note(f"{alias!r} is not carried over: {problem}")
            return
        for name, value in fields.items():
            if problem := _refusal({"alias": alias} | kept | {name: value}, ModelSpec):
                note(f"What would be its {name} is not carried over: {problem}")
            else:
                kept[name] = value
        self.tables["models"][alias] = kept

    def _presets(self, parameters: dict[str, Any], note: Note) -> dict[str, Any]:
        """A name that ends in a question mark is set only where the client has left it out."""
        presets: dict[str, dict[str, Any]] = {"defaults": {}, "overrides": {}}
        for key, value in parameters.items():
            field, member = "defaults" if key.endswith("?") else "overrides", {key.removesuffix("?"): value}
            if problem := _refusal({"name": "any", "targets": {"other": 1}, field: member}, Split):
                note(f"The parameter {shown(key)} is not carried over: {problem}")
            else:
                presets[field] |= member
        return presets

    def _claim(self, name: str, note: Note, *, must: bool = False) -> str:
        """A free name that poold allows. Unless it `must` give one, the result is empty if the name is taken."""
        allowed = name
        if not is_name(name):
            allowed = re.sub(r"[^A-Za-z0-9.:@+_-]+", "-", name).strip(".:@+_-")[: MAX_NAME_LENGTH - 10] or "model"
        if allowed in self._taken and not must:
            note(f"The name {shown(name)} is in use already, and is not carried over.")
            return ""
        free = next(
            each
            for each in (allowed, *(f"{allowed}-{n}" for n in range(2, len(self._taken) + 3)))
            if each not in self._taken
        )
        if free != name:
            note(f"The name {shown(name)} cannot be used, so clients must ask for {free!r}.")
        self._taken.add(free)
        return free

    def _runtime_name(self, engine: str, runtime: dict[str, Any]) -> str | None:
        """An engine's first program becomes its default."""
        known = self._runtimes.setdefault(engine, [])
        known += [] if runtime in known else [runtime]
        if not (place := known.index(runtime)):
            self.tables[engine] |= runtime
            return None
        self.tables[engine].setdefault("runtimes", {})[name := f"{engine}-{place + 1}"] = runtime
        return name

    def _models_named(self, names: Any, note: Note) -> dict[str, dict[str, Any]]:
        found = {}
        for name in map(text, items(names)):
            if (alias := self._aliases.get(name, "")) in self.tables["models"]:
                found[alias] = self.tables["models"][alias]
            else:
                note(f"{shown(name)} is no model, and is left out.")
        return found

    def _noting(self, at: str) -> Note:
        return lambda sentence: self.notes.append(f"{at}: {sentence}")

    def _note_rest(self, entry: Mapping[str, Any], note: Note) -> None:
        for key, value in entry.items():
            if value or (value == 0 and value is not False):
                why = _WHY_NOT.get(key.replace("strip_params", "stripParams"), "poold has no such setting")
                note(f"{key} is not carried over: {why}.")


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {}) or name == "health_path"}


def _refusal(fields: dict[str, Any], shape: type) -> str | None:
    try:
        codec.read_strictly(fields, shape)
    except PoolError as error:
        return error.message
    return None

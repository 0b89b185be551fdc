"""Carries llama-swap's models, peers, groups and settings over."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from poold.cli.importers.draft import ConfigDraft, Note, given, note_rest, preset, refusal
from poold.cli.importers.llama_swap.macros import Macros
from poold.cli.importers.llama_swap.servers import PORT, ServerImport, base_url
from poold.cli.importers.yaml_file import items, number, read_yaml, table, text
from poold.config.schema import RouterConfig
from poold.domain.checks import shown
from poold.domain.errors import invalid
from poold.domain.models.profile import of_task
from poold.domain.models.wildcards import ANY

_BY_MEMORY = "poold keeps as many models awake as the memory holds. Give commands their real memory_gib to share a GPU"
_NOT_STRIPPED = "poold removes nothing from a request to its own servers. Fix their values in overrides"
_WHY_NOT = {
    "matrix": _BY_MEMORY,
    "startPort": "poold takes ports from engine_ports under [worker]",
    "sendLoadingState": "poold sends keep-alives while a model loads",
    "includeAliasesInList": "poold always lists aliases",
    "unlisted": "poold lists every model that a key may use",
    "filters.stripParams": _NOT_STRIPPED,
    "filters.strip_params": _NOT_STRIPPED,
    "capabilities.context": "poold lists the context that the server has, or else max_model_len",
}
_LOG_LEVELS = {"debug": "debug", "info": "info", "warn": "warning", "error": "error"}
_SHORTEST_START_S = 15


def import_llama_swap(file: Path, environ: Mapping[str, str]) -> ConfigDraft:
    source, repeats = read_yaml(file)
    if repeats:
        raise invalid(f"{file} is not valid YAML on {repeats[0]}.")
    if not (isinstance(source, dict) and (source.get("models") or source.get("peers"))):
        raise invalid(f"{file} has neither models nor peers. Give llama-swap's config.yaml.")
    return _Import(source, file.absolute().parent, environ).run()


class _Import:
    def __init__(self, source: dict[str, Any], folder: Path, environ: Mapping[str, str]) -> None:
        self._draft = ConfigDraft()
        self._tables = self._draft.tables
        self._folder = folder
        self._source = source
        self._macros = Macros(table(source.pop("macros", None), "macros"), environ)
        self._aliases: dict[str, str] = {}
        """The model for each of llama-swap's names."""
        self._runtimes: dict[str, list[dict[str, Any]]] = {}

    def run(self) -> ConfigDraft:
        source, draft = self._source, self._draft
        entries, global_ttl = table(source.pop("models", None), "models"), number(source.pop("globalTTL", None))
        self._aliases = {name: draft.claim(name, draft.noting(f"models.{name}"), must=True) for name in entries}
        for name, entry in entries.items():
            self._add_model(name, table(entry, f"models.{name}"), global_ttl)
        for name, entry in table(source.pop("peers", None), "peers").items():
            self._add_peer(name, table(entry, f"peers.{name}"))
        for name, entry in table(source.pop("groups", None), "groups").items():
            self._add_group(f"groups.{name}", table(entry, f"groups.{name}"))
        self._add_hooks(table(source.pop("hooks", None), "hooks"))
        self._add_settings()
        note_rest(source, draft.noting(), _WHY_NOT)
        return draft

    def _add_model(self, name: str, entry: dict[str, Any], global_ttl: Any) -> None:
        alias, at = self._aliases[name], f"models.{name}"
        own = table(entry.pop("macros", None), f"{at}.macros")
        macros = self._macros.beside(own | {"MODEL_ID": name, "PORT": PORT, "PID": "{pid}"})
        note = self._draft.noting(at)
        server = ServerImport(entry, macros, at, self._folder, note)
        fields = server.fields()
        if server.runtime:
            fields["runtime"] = self._runtime_name(*server.runtime)
        elif alias != name:
            fields["served_name"] = fields["served_name"] or name

        def take(key: str) -> Any:
            return macros.expand(entry.pop(key, None), f"{at}.{key}")

        fields["description"] = ": ".join(filter(None, (text(take("name")), text(take("description")))))
        fields["capacity"] = number(take("concurrencyLimit")) or None
        fields["capabilities"] = _capabilities(capabilities := table(take("capabilities"), f"{at}.capabilities"))
        ttl = global_ttl if (ttl := number(take("ttl"))) in (None, -1) else ttl
        if fields["engine"] != "remote":
            fields |= {"min_replicas": 0, "sleep": None if ttl is None else {"unload_after_s": ttl}}
        filters = table(take("filters"), f"{at}.filters")
        variants = table(filters.pop("setParamsByID", None), f"{at}.filters.setParamsByID")
        base = table(variants.pop(name, None), f"{at}.filters.setParamsByID.{name}")
        fields |= _presets(table(filters.pop("setParams", None), f"{at}.filters.setParams") | base, note)
        further = [text(each.get("id") if isinstance(each, dict) else each) for each in items(take("aliases"))]
        self._aliases = dict.fromkeys([*further, *variants], alias) | self._aliases
        fields["aliases"] = [
            claimed for each in further if each not in variants and (claimed := self._draft.claim(each, note))
        ]
        if fields["aliases"] and not server.runtime:
            # Unless it has useModelName, llama-swap lets the server see which name was asked for.
            fields["served_name"] = fields["served_name"] or ANY
        self._draft.put_model(alias, fields, note)
        for variant, parameters in variants.items():
            parameters = table(parameters, f"{at}.filters.setParamsByID.{variant}")
            if inherited := sorted(base.keys() - parameters.keys()):
                note(f"{shown(variant)} now also gets {', '.join(inherited)}, which only the model's own name did.")
            if alias in self._tables["models"] and (split := self._draft.claim(variant, note)):
                self._tables["splits"][split] = {"targets": {alias: 1}} | given(_presets(parameters, note))
        _note_rest(entry, note, filters=filters, capabilities=capabilities)

    def _add_peer(self, name: str, entry: dict[str, Any]) -> None:
        note, entry = self._draft.noting(f"peers.{name}"), self._macros.expand(entry, f"peers.{name}")
        filters = table(entry.pop("filters", None), f"peers.{name}.filters")
        fields = {
            "engine": "remote",
            "url": base_url(text(entry.pop("proxy", None))),
            "api_key": text(entry.pop("apiKey", None)),
            "drop_params": text(filters.pop("stripParams", None)).replace(",", " ").split(),
        }
        fields |= _presets(table(filters.pop("setParams", None), f"peers.{name}.filters.setParams"), note)
        for model in map(text, items(entry.pop("models", None))):
            alias = self._draft.claim(f"{name}/{model}" if model in self._draft.names else model, note, must=True)
            if model != alias and model in self._draft.names:
                note(f"{shown(model)} is taken, so this peer's is named {alias!r}.")
            self._draft.put_model(alias, fields | {"served_name": model if model != alias else None}, note)
        _note_rest(entry, note, filters=filters)

    def _add_group(self, at: str, entry: dict[str, Any]) -> None:
        note = self._draft.noting(at)
        members, is_persistent = self._models_named(entry.pop("members", None), note), entry.pop("persistent", False)
        for alias, fields in members.items() if is_persistent is True else ():
            if fields.get("command") and not (fields.get("gpu_id") or "memory_gib" in fields):
                fields["priority"] = 1
                note(f"{alias!r} would block a whole GPU, so it only gets a priority. Size it, and set always_on.")
            else:
                fields |= {"always_on": True, "min_replicas": 1}
        note(f"swap and exclusive are not carried over: {_BY_MEMORY}.")
        _note_rest({key: value for key, value in entry.items() if key not in ("swap", "exclusive")}, note)

    def _add_hooks(self, hooks: dict[str, Any]) -> None:
        note, on_startup = self._draft.noting("hooks"), table(hooks.pop("on_startup", None), "hooks.on_startup")
        for fields in self._models_named(on_startup.pop("preload", None), note).values():
            fields["min_replicas"] = 1
        _note_rest(hooks | on_startup, note)

    def _add_settings(self) -> None:
        source = self._source
        if keys := [text(each).strip() for each in items(self._macros.expand(source.pop("apiKeys", None), "apiKeys"))]:
            if refusal({"api_keys": keys}, RouterConfig):
                # Without its keys, the pool would be open to all.
                raise invalid("Each of apiKeys must be ASCII text without spaces, and not empty.")
            self._tables["router"]["api_keys"] = keys
        if type(timeout_s := number(source.get("healthCheckTimeout"))) in (int, float):
            self._tables["worker"]["start_timeout_s"] = min(max(timeout_s or 0, _SHORTEST_START_S), 10**6)
            del source["healthCheckTimeout"]
        if text(source.get("logLevel")).lower() in _LOG_LEVELS:
            self._tables["log"]["level"] = _LOG_LEVELS[text(source.pop("logLevel")).lower()]

    def _runtime_name(self, engine: str, runtime: dict[str, Any]) -> str | None:
        """An engine's first program becomes its default."""
        known = self._runtimes.setdefault(engine, [])
        known += [] if runtime in known else [runtime]
        if not (place := known.index(runtime)):
            self._tables[engine] |= runtime
            return None
        self._tables[engine].setdefault("runtimes", {})[name := f"{engine}-{place + 1}"] = runtime
        return name

    def _models_named(self, names: Any, note: Note) -> dict[str, dict[str, Any]]:
        found = {}
        for name in map(text, items(names)):
            if (alias := self._aliases.get(name, "")) in self._tables["models"]:
                found[alias] = self._tables["models"][alias]
            else:
                note(f"{shown(name)} is no model, and is left out.")
        return found


def _presets(parameters: dict[str, Any], note: Note) -> dict[str, Any]:
    """A name that ends in a question mark is set only where the client has left it out."""
    defaults = {name.removesuffix("?"): value for name, value in parameters.items() if name.endswith("?")}
    overrides = {name: value for name, value in parameters.items() if not name.endswith("?")}
    return {"defaults": preset("defaults", defaults, note), "overrides": preset("overrides", overrides, note)}


def _capabilities(said: dict[str, Any]) -> list[str]:
    """llama-swap says what goes in and what comes out. This removes the keys that it carries over."""
    takes, gives = items(said.pop("in", None)), items(said.pop("out", None))
    tools, reranks = said.pop("tools", None) is True, said.pop("reranker", None) is True
    tasks = {
        "rerank": reranks,
        "chat": not reranks and (tools or "image" in takes or "text" in takes) and (not gives or "text" in gives),
        "transcription": "audio" in takes and "text" in gives,
        "speech": "audio" in gives,
        "images": "image" in gives,
    }
    held = (task for task, holds in tasks.items() if holds)
    return [name for task in held for name in of_task(task, tools=tools, reasoning=False, vision="image" in takes)]


def _note_rest(entry: dict[str, Any], note: Note, **inner: dict[str, Any]) -> None:
    nested = {f"{name}.{key}": value for name, left in inner.items() for key, value in left.items()}
    note_rest(entry | nested, note, _WHY_NOT)

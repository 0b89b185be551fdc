"""Finds and reads the config file, and completes it from the environment and the command line."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from poold.config.schema import ENGINE_TABLES, Config, ManagerConfig, Settings, Standing
from poold.domain import codec
from poold.domain.checks import shown
from poold.domain.errors import PoolError, StartupError, invalid
from poold.domain.models.spec import alias_for
from poold.engines.registry import ENGINES
from poold.models.spec import ModelSpec
from poold.util.home import expand_home

_FROM_ENVIRONMENT = {
    "POOLD_ADMIN_KEY": ("router", "admin_key"),
    "POOLD_CLUSTER_TOKEN": ("cluster", "token"),
    "POOLD_OIDC_SECRET": ("oidc", "client_secret"),
    **{variable: (name, key) for name, each in ENGINES.items() for variable, key in each.table_variables.items()},
}


def load_config(
    path: str | None, environ: Mapping[str, str], *, models: Sequence[str] = (), managers: Sequence[str] = ()
) -> Config:
    file = find_config(path, environ)
    return config_from(read_toml(file) if file else {}, file, environ, models=models, managers=managers)


def config_from(
    tables: dict[str, Any],
    file: Path | None,
    environ: Mapping[str, str],
    *,
    models: Sequence[str] = (),
    managers: Sequence[str] = (),
) -> Config:
    origin = str(file) if file else "the command line"
    try:
        _complete(tables, environ, models, managers)
        _name_entries(tables)
        _resolve_paths(tables, file.parent if file else Path.cwd())
        settings = codec.read_strictly(tables, Settings)
        config = Config(origin=origin, **attrs.asdict(settings, recurse=False))
        standing = next((each for each in Standing if os.access(config.identity_file(each), os.F_OK)), None)
        return _with_full_urls(attrs.evolve(config, standing=standing))
    except PoolError as error:
        raise StartupError(f"{origin}: {error.message}") from None


def find_config(path: str | None, environ: Mapping[str, str]) -> Path | None:
    if named := path or environ.get("POOLD_CONFIG"):
        return Path(expand_home(named)).absolute()
    return next((file for file in (Path.cwd() / "poold.toml", Path("/etc/poold/poold.toml")) if _is_there(file)), None)


def _is_there(file: Path) -> bool:
    try:
        return file.exists()
    except PermissionError:
        # Other users cannot read the service's folder. Their own poold runs without a file.
        return False


def read_toml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"{file}: {error.strerror}. Give --config the path of a TOML file.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise StartupError(f"{file}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file} is not valid TOML: {error}.{_syntax_hint(text, error)}") from None
    except RecursionError:
        raise StartupError(f"{file} is nested too deeply.") from None


def _syntax_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    hints = (
        (r"^\s*gpu_id\s*=\s*\d+\s*,", 'Put the GPUs in quotes, as in gpu_id = "0,1".'),
        (r"^\s*(---|[\w-]+:(\s|$))", "This looks like YAML. Write [table] and key = value."),
        (r'^\s*\{\s*("|$)', "This looks like JSON. Write [table] and key = value."),
        (r"[\u201c\u201d\u2018\u2019]", 'The line has curly quotes. Use straight ones: ".'),
        (r"[\u00a0\u200b\u3000]", "The line has a special space. Type it again with plain ones."),
        (r"^\s*\[models\.[^\"']*[^A-Za-z0-9_.\]\s-]", 'Put the alias in quotes, as in [models."org/name"].'),
        (r"=\s*(True|False|yes|no)\b", "Write true or false."),
        (r"=\s*[A-Za-z/~]", "Put text in quotes."),
    )
    return next((f" {hint}" for pattern, hint in hints if re.search(pattern, line)), "")


def _table(tables: dict[str, Any], name: str) -> dict[str, Any]:
    """The named table. If the value is no table, the schema refuses it later."""
    table = tables.setdefault(name, {})
    return table if isinstance(table, dict) else {}


def _complete(
    tables: dict[str, Any], environ: Mapping[str, str], models: Sequence[str], managers: Sequence[str]
) -> None:
    for variable, (table, key) in _FROM_ENVIRONMENT.items():
        if value := environ.get(variable, "").strip():
            _table(tables, table).setdefault(key, value)
    state_home = Path(environ.get("XDG_STATE_HOME") or "~/.local/state")
    default_state = environ.get("STATE_DIRECTORY", "").partition(":")[0] or str(state_home / "poold")
    _table(tables, "node").setdefault("state_dir", default_state)
    if managers:
        _table(tables, "cluster")["managers"] = list(managers)
    elif listed := environ.get("POOLD_MANAGERS", "").replace(",", " ").split():
        _table(tables, "cluster").setdefault("managers", listed)
    sources: dict[str, str] = {}
    for model in models:
        local = model.startswith(("/", "~", ".")) or Path(model).exists()
        source = str(Path(expand_home(model)).resolve()) if local else model
        alias = alias_for(source)
        if sources.setdefault(alias, source) != source:
            both = f"{sources[alias]} and {source} would both be served as {alias!r}"
            raise invalid(f"With --model, {both}. Give them aliases in a config file.")
        _table(tables, "models").setdefault(alias, {"model_path" if local else "model_name": source})


def _name_entries(tables: dict[str, Any]) -> None:
    for kind, key in (("models", "alias"), ("splits", "name"), ("teams", "name"), ("keys", "name")):
        for name, entry in _table(tables, kind).items():
            if not isinstance(entry, dict):
                continue
            at = codec.path_to(kind, name)
            if kind == "models" and (rest := _rest_of_alias(entry)):
                raise invalid(f'{at} has a dot in its alias. Put it in quotes: [models."{name}.{rest}"].')
            if entry.setdefault(key, name) != name:
                raise invalid(f"{at}.{key} differs from the table's name, which is the {key}. Remove it.")


def _rest_of_alias(entry: dict[str, Any]) -> str | None:
    """TOML reads [models.llama-3.1] as a table "1" inside "llama-3"."""
    for key, value in entry.items():
        if isinstance(value, dict) and key not in attrs.fields_dict(ModelSpec):
            if value.keys() & {"model_name", "model_path", "fake", "engine"}:
                return key
            if rest := _rest_of_alias(value):
                return f"{key}.{rest}"
    return None


def _resolve_paths(tables: dict[str, Any], folder: Path) -> None:
    """Relative paths start at the config file's folder."""

    def resolve(table: object, *keys: str, keep_home: bool = False) -> None:
        for key in keys:
            if isinstance(table, dict) and isinstance(path := table.get(key), str) and path:
                table[key] = path if keep_home and path.startswith("~") else absolute(path)

    def absolute(path: str) -> str:
        if path.startswith("$"):
            raise invalid(f"{shown(path)} begins with a variable, and none is expanded. Write ~ or the whole path.")
        return expand_home(path) if path.startswith("~") else str(folder / path)

    def program(name: object) -> object:
        """A bare name is looked up in PATH."""
        return absolute(name) if isinstance(name, str) and "/" in name else name

    resolve(_table(tables, "node"), "state_dir")
    resolve(_table(tables, "batch"), "dir")
    resolve(_table(tables, "responses"), "dir")
    resolve(_table(tables, "tls"), "cert", "key", "ca")
    engines = [_table(tables, name) for name in ENGINE_TABLES]
    named = [runtime for engine in engines for runtime in _table(engine, "runtimes").values()]
    for runtime in (*engines, *named, _table(tables, "containers"), *_table(tables, "models").values()):
        if isinstance(runtime, dict) and "image" in runtime:
            continue
        if isinstance(runtime, dict) and "python" in runtime:
            runtime["python"] = program(runtime["python"])
        for key in ("command", "stop_command"):
            if isinstance(runtime, dict) and isinstance(command := runtime.get(key), list) and command:
                command[0] = program(command[0])
    for model in _table(tables, "models").values():
        # A model may run on another host, so its worker expands "~".
        resolve(model, "model_path", keep_home=True)


def _with_full_urls(config: Config) -> Config:
    scheme = "https" if config.tls.cert or config.tls.ca else "http"
    port = ManagerConfig().port
    managers = tuple(full_url(url, scheme, port, "cluster.managers") for url in config.cluster.managers)
    etcd = tuple(full_url(url, "http", 2379, "manager.etcd") for url in config.manager.etcd)
    return attrs.evolve(
        config,
        cluster=attrs.evolve(config.cluster, managers=managers),
        manager=attrs.evolve(config.manager, etcd=etcd),
    )


def full_url(text: str, scheme: str, port: int, key: str) -> str:
    """Completes a URL that may lack its scheme or port, or end in a slash."""
    text = text.strip().rstrip("/")
    if "@" in text:
        raise invalid(f"{key} holds a user or a password. Give those as their own settings.")
    try:
        url = urlsplit(text if "://" in text else f"{scheme}://{text}")
        if url.scheme in ("http", "https") and url.hostname and not (url.path or url.query):
            return url.geturl() if url.port or "://" in text else f"{url.geturl()}:{port}"
    except ValueError:
        pass
    raise invalid(f"{key} holds {shown(text)}, which is not a URL such as '{scheme}://10.0.0.5:{port}'.")

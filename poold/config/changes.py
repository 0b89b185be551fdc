"""What a changed file means for a daemon that is running."""

from typing import Any

import attrs
from attrs import evolve, frozen

from poold.config.schema import ENGINE_TABLES, Config, Settings
from poold.domain.codec import path_to

_WHOLE_TABLES = frozenset({"oidc", "sleep", *ENGINE_TABLES, "containers", "audit", "log", "webhook"})
# These keys take effect on a reload. A change to any other is reported as needing a restart.
_KEYS = {
    "node": {"drain_timeout_s", "insecure"},
    "router": {
        "api_keys",
        "admin_key",
        "queue_timeout_s",
        "request_timeout_s",
        "keep_alive_s",
        "client_stall_timeout_s",
        "max_body_mb",
        "prefix_affinity",
        "probe_timeout_s",
        "cors_origins",
        "open_metrics",
        "trusted_proxies",
        "public_url",
    },
    "manager": {"scale_up_after_s", "scale_down_after_s"},
    "worker": {
        "engine_ports",
        "gpu_ports",
        "engine_sockets",
        "start_timeout_s",
        "stop_timeout_s",
        "hang_timeout_s",
        "crash_limit",
        "crash_cooldown_s",
        "restart_backoff_s",
        "max_log_mb",
        "reserve_gib",
        "sleep_ram_gib",
        "weights_limit_gib",
        "copy_mb_per_s",
        "labels",
    },
    "batch": {"max_file_mb", "max_lines", "max_total_gb", "keep_days", "quiet_s"},
    "responses": {"keep_days", "max_total_gb"},
    "history": {"keep_days", "max_gb"},
    "cluster": {"heartbeat_interval_s", "heartbeat_timeout_s"},
}


@frozen(kw_only=True)
class ConfigDiff:
    config: Config
    """The running config, with the new values of all keys that can change without a restart."""
    applied: tuple[str, ...]
    needs_restart: tuple[str, ...]


def changes_between(running: Config, new: Config) -> ConfigDiff:
    tables: dict[str, Any] = {}
    applied, needs_restart = [], []
    for table in (field.name for field in attrs.fields(Settings)):
        before, after = getattr(running, table), getattr(new, table)
        if isinstance(after, dict):
            tables[table] = after
            applied += [path_to(table, name) for name in before | after if before.get(name) != after.get(name)]
            continue
        keys = [field.name for field in attrs.fields(type(after))]
        changed = [key for key in keys if getattr(before, key) != getattr(after, key)]
        live = [key for key in changed if _is_live(table, key, running, new)]
        tables[table] = evolve(before, **{key: getattr(after, key) for key in live})
        applied += [f"{table}.{key}" for key in live]
        needs_restart += [f"{table}.{key}" for key in changed if key not in live]
    return ConfigDiff(config=evolve(running, **tables), applied=tuple(applied), needs_restart=tuple(needs_restart))


def _is_live(table: str, key: str, running: Config, new: Config) -> bool:
    if table == "tls" and key in ("cert", "key"):
        # A certificate can be renewed, but peers know this host by its scheme.
        return running.tls.scheme == new.tls.scheme
    return table in _WHOLE_TABLES or key in _KEYS.get(table, ())

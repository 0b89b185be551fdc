"""The number that says which daemons understand each other in full."""

from attrs import frozen

PROTOCOL = 3
"""Raise it with any field that an older daemon must not ignore, and with any new value of an enum that daemons send."""

_FIELDS_OF_0_1 = """
    revision hosts kv_cache_tokens tool_parser reasoning_parser command image health_path stop_command sleep_call
    wake_call url api_key served_name paths aliases description defaults overrides capabilities fit_max_tokens price
    awake_hours timezone spill_after_s
"""
FEATURES_OF_0_1 = (
    "engine command",
    "engine remote",
    *(f"field {name}" for name in _FIELDS_OF_0_1.split()),
    "feature of GGUF files from the Hub",
    "feature of runtimes for llama.cpp",
    "feature of teams and budgets",
)
"""What poold 0.1 reads in place of the number. It never grows.

Without it, a manager of 0.1 would move its models off an upgraded host, such as the first of three managers.
"""


@frozen(kw_only=True)
class ManagerProtocol:
    protocol: int = 0
    features: tuple[str, ...] = ()

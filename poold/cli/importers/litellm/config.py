"""Carries LiteLLM's config over, with the keys of its database."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from poold.cli.importers.draft import ConfigDraft, note_rest
from poold.cli.importers.litellm.deployments import ABOUT_DROPPING, Deployment, deployment_of, price_in, timeouts_in
from poold.cli.importers.litellm.groups import ModelGroups
from poold.cli.importers.litellm.keys import KeyImport
from poold.cli.importers.litellm.providers import ADDRESS
from poold.cli.importers.litellm.records import LiteLlmRecords
from poold.cli.importers.litellm.source import LeftOut, UnsetVariable, Variables, read_config
from poold.cli.importers.yaml_file import items, table, text
from poold.config.schema import WorkerConfig
from poold.domain.access import hash_key
from poold.domain.errors import invalid
from poold.domain.models.wildcards import ANY

_SECTIONS = ("router_settings", "litellm_settings", "general_settings")
_WHY_NOT = {
    **dict.fromkeys(("num_retries", "allowed_fails", "cooldown_time", "retry_policy"), "poold retries by itself"),
    **dict.fromkeys(("context_window_fallbacks", "content_policy_fallbacks"), "a refused request has no fallback"),
    "drop_params": ABOUT_DROPPING,
    "routing_strategy": "poold shares a group's requests by weight",
    "max_budget": "poold has budgets for keys and teams",
    "store_model_in_db": "only the models in the file are imported",
}


async def import_litellm(file: Path, key_sources: Sequence[str], environ: Mapping[str, str]) -> ConfigDraft:
    draft = ConfigDraft()
    source = read_config(file, draft.noting())
    settings = {name: table(source.pop(name, None), name) for name in _SECTIONS}
    variables = Variables(environ, table(source.pop("environment_variables", None), "environment_variables"))
    master = settings["general_settings"].pop("master_key", None)
    master_key = variables.get("LITELLM_MASTER_KEY")
    with suppress(LeftOut):
        master_key = text(variables.expand(master)).strip() or master_key
    records = LiteLlmRecords()
    for each in key_sources:
        if each.startswith(("http://", "https://")):
            await records.fetch(each, environ.get("LITELLM_MASTER_KEY") or master_key)
        else:
            records.read(Path(each))

    deployments, unset = _deployments(source, variables, records, draft)
    groups = ModelGroups(draft, deployments, _aliases(settings))
    usual = timeouts_in(settings["litellm_settings"], variables) | timeouts_in(settings["router_settings"], variables)
    _add_timeout(draft, [usual | each.timeouts for group in deployments.values() for each in group])
    (keys := KeyImport(draft, groups, records)).run()
    groups.add_fallbacks(_fallbacks(settings))
    if master_key and hash_key(master_key) not in records.rows["keys"]:
        keys.add("master", hash_key(master_key), {})
        draft.noting("master_key")("It becomes a client's key. To manage the pool, set admin_key under [router].")
    elif (master or key_sources) and not master_key:
        name = keys.add("master", None, {})
        draft.noting("master_key")(
            f"It is not known here, so the key {name!r} has no secret. It keeps the pool closed."
        )
    if records.keys_in_all > (read := len(records.rows["keys"])):
        draft.noting("--keys")(f"Only {read} of LiteLLM's {records.keys_in_all} keys are there. Add the other pages.")

    _note_needs(draft)
    if settings["router_settings"].get("routing_strategy") == "simple-shuffle":
        del settings["router_settings"]["routing_strategy"]
    for at, rest in (*settings.items(), ("", source)):
        note_rest(rest, draft.noting(at), _WHY_NOT)
    if unset:
        draft.noting()(
            "Deployments are missing, since only a key can stay a reference to the environment. Give these the values "
            f"that LiteLLM has, and import again: export {' '.join(f'{name}=...' for name in sorted(unset))}"
        )
    return draft


def _deployments(
    source: dict[str, Any], variables: Variables, records: LiteLlmRecords, draft: ConfigDraft
) -> tuple[dict[str, list[Deployment]], set[str]]:
    """By name, and the variables that the missing ones need."""
    credentials = {
        text(each.get("credential_name")): table(each.get("credential_values"), "credential_values")
        for each in _entries(source, "credential_list")
    }
    prices = {_identity(each): price_in(table(each.get("model_info"), "model_info")) for each in records.deployments}
    found: dict[str, list[Deployment]] = {}
    unset: set[str] = set()
    for place, entry in enumerate(_entries(source, "model_list"), 1):
        name, model = _identity(entry)
        if not entry.pop("model_name", None):
            raise invalid(f"Entry {place} of model_list has no model_name.")
        params, note = table(entry.get("litellm_params"), f"litellm_params of {name}"), draft.noting(name)
        group = found.setdefault(name, [])
        try:
            credential = text(params.pop("litellm_credential_name", None))
            if credential and credential not in credentials:
                raise LeftOut(f"the credential {credential!r} is not in credential_list")
            entry["litellm_params"] = params = params | credentials.get(credential, {})
            group.append(deployment := deployment_of(entry, variables, note))
            deployment.fields["price"] = prices.get((name, model), {}) | deployment.fields["price"]
        except LeftOut as why:
            note(f"A deployment is left out, since {why}.")
            if isinstance(why, UnsetVariable):
                unset |= {why.name, *variables.unset_in(map(params.get, ADDRESS))}
    for name, _ in prices:
        if name not in found and not any(ANY in each and name.startswith(each.partition(ANY)[0]) for each in found):
            draft.noting(name)("It is left out, since it is only in LiteLLM's database. Add it to the file.")
    return found, unset


def _add_timeout(draft: ConfigDraft, timeouts: list[dict[str, float]]) -> None:
    """LiteLLM's timeouts bound a silence. `request_timeout_s` would cut long streams, and leave fallbacks no time."""
    default = WorkerConfig().hang_timeout_s
    longest = max((seconds for each in timeouts for seconds in each.values()), default=None)
    if longest is not None and longest > default:
        draft.tables["worker"]["hang_timeout_s"] = longest
        draft.noting()(f"The longest timeout, {longest:g} s, now holds for all models: hang_timeout_s under [worker].")
    elif longest is not None:
        # A shorter one would also take the pool's own engines for hung.
        draft.noting()(f"Its timeouts are not carried over. A service may be silent for hang_timeout_s, {default:g} s.")


def _entries(source: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [table(each, f"Each entry of {key}") for each in items(source.pop(key, None))]


def _identity(entry: dict[str, Any]) -> tuple[str, str]:
    name = text(entry.get("model_name"))
    return name, text(table(entry.get("litellm_params"), f"litellm_params of {name}").get("model"))


def _aliases(settings: dict[str, dict[str, Any]]) -> dict[str, str]:
    aliases = table(settings["router_settings"].pop("model_group_alias", None), "model_group_alias")
    aliases |= table(settings["litellm_settings"].pop("model_alias_map", None), "model_alias_map")
    return {name: _name_in(target) for name, target in aliases.items()}


def _fallbacks(settings: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    """The first list for a name counts, and the router's come first."""
    found: dict[str, list[str]] = {}
    for section in (settings["router_settings"], settings["litellm_settings"]):
        entries = items(section.pop("fallbacks", None))
        plain = [each for each in entries if not isinstance(each, dict)] or section.pop("default_fallbacks", None)
        for entry in (*(each for each in entries if isinstance(each, dict)), {ANY: plain} if plain else {}):
            for name, targets in entry.items():
                found.setdefault(name, list(map(_name_in, items(targets))))
    return found


def _name_in(target: Any) -> str:
    return text(target.get("model") if isinstance(target, dict) else target)


def _note_needs(draft: ConfigDraft) -> None:
    models, holders = draft.tables["models"], (*draft.tables["keys"].values(), *draft.tables["teams"].values())
    if needed := sorted({each["api_key_env"] for each in models.values() if "api_key_env" in each}):
        draft.noting()(f"Set these in the environment of poold's workers: {', '.join(needed)}.")
    if any("cost" in each.get("budget", ()) for each in holders):
        for alias in (alias for alias, each in models.items() if "price" not in each):
            draft.noting(alias)("No price is known, so requests count against no budget. Set price.")

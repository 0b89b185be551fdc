"""Reads the keys in LiteLLM's database, and whatever else limits them, from its API or from saved replies."""

import json
import re
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
from attrs import define, field

from poold.domain.access import hash_key
from poold.domain.errors import invalid

Row = dict[str, Any]

# Each kind with the member that identifies a row. A row also holds the ids of the kinds after its own.
_KINDS = {"keys": "token", "teams": "team_id", "users": "user_id", "organizations": "organization_id"}
_KINDS["budgets"] = "budget_id"
_ROUTES = {
    "keys": "/key/list?return_full_object=true&size=100&page={page}",
    "teams": "/team/list",
    "users": "/user/list?page_size=100&page={page}",
    "organizations": "/organization/list",
    "budgets": "/budget/list",
    "data": "/model/info",
}
_TIMEOUT_S = 120


@define
class LiteLlmRecords:
    rows: dict[str, dict[str, Row]] = field(factory=lambda: {kind: {} for kind in _KINDS})
    """By kind and id."""
    deployments: list[Row] = field(factory=list)
    """As LiteLLM runs them: with the prices from its own table, and with those that only its database has."""
    keys_in_all: int = 0

    def read(self, file: Path) -> None:
        """The file may hold several replies, one after another."""
        try:
            content, at = file.read_text("utf-8-sig").strip(), 0
            while content[at:] or not at:
                reply, at = json.JSONDecoder().raw_decode(content, at)
                self._add(reply, str(file))
                at += len(content[at:]) - len(content[at:].lstrip())
        except OSError as error:
            raise invalid(f"{file}: {error.strerror}.") from None
        except UnicodeError:
            raise invalid(f"{file} is not text in UTF-8. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise invalid(f"{file} is not valid JSON ({error}). Give the replies of LiteLLM's API.") from None

    async def fetch(self, url: str, master_key: str) -> None:
        if not re.fullmatch(r"[!-~]+", master_key):
            raise invalid("Set LITELLM_MASTER_KEY to LiteLLM's master key, with which its keys are read.")
        if "@" in url:
            raise invalid("--keys must be a URL with no user or password. The key goes in LITELLM_MASTER_KEY.")
        base = re.sub(r"(/v1|/ui|/key/list)?/*(\?.*)?$", "", url)
        headers, timeout = {"Authorization": f"Bearer {master_key}"}, aiohttp.ClientTimeout(_TIMEOUT_S)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            for kind, route in _ROUTES.items():
                for page in count(1):
                    address = base + route.format(page=page)
                    reply = await _get(session, address, is_optional=kind not in ("keys", "teams"))
                    self._add(reply, address, kind)
                    pages = reply.get("total_pages") if isinstance(reply, dict) and reply.get(kind) else None
                    if "{page}" not in route or not isinstance(pages, int) or page >= pages:
                        break

    def _add(self, reply: Any, origin: str, kind: str | None = None) -> None:
        if isinstance(reply, list):
            for each in reply:
                self._add(each, origin, kind)
        elif not isinstance(reply, dict):
            raise invalid(f"{origin} holds hashes without their limits. Ask for /key/list?return_full_object=true.")
        elif "model_name" in reply:
            self.deployments.append(reply)
        elif isinstance(reply.get("info"), dict) and isinstance(key := reply.get("key"), str):
            self._add(reply["info"] | {"token": hash_key(key) if key.startswith("sk-") else key}, origin)
        elif kind := next((each for each in (kind, *_KINDS) if each in _KINDS and reply.get(_KINDS[each])), None):
            self.rows[kind][str(reply[_KINDS[kind]])] = reply
            # A team's reply holds its keys, but not always their hashes.
            for key in reply.get("keys") or () if kind == "teams" else ():
                if isinstance(key, dict) and isinstance(key.get("token"), str):
                    self.rows["keys"].setdefault(key["token"], {"team_id": reply["team_id"]} | key)
        elif lists := [name for name in _ROUTES if isinstance(reply.get(name), list | dict)]:
            if "keys" in lists and isinstance(total := reply.get("total_count"), int):
                self.keys_in_all = total
            for name in lists:
                self._add(reply[name], origin, name)
        else:
            raise invalid(f"{origin} holds something that is neither a key with its token nor a team.")


async def _get(session: aiohttp.ClientSession, url: str, *, is_optional: bool) -> Any:
    """Older versions lack some routes, and others need a licence."""
    try:
        async with session.get(url, allow_redirects=False) as reply:
            if reply.status == 200:
                return await reply.json(content_type=None)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise invalid(f"{url} cannot be reached: {str(error) or 'no answer'}.") from None
    except ValueError:
        raise invalid(f"{url} does not answer in JSON. Give LiteLLM's own address.") from None
    if is_optional:
        return []
    fix = "Check LITELLM_MASTER_KEY" if reply.status in (401, 403) else "Check the address, and that it has a database"
    raise invalid(f"{url} answers with status {reply.status}. {fix}.")

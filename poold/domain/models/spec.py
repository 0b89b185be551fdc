"""The fields with which its owner describes a model, in TOML or JSON."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any, Self

import msgspec
from attrs import evolve, field, fields_dict, frozen

from poold.domain import checks, codec
from poold.domain.checks import between, must_be, not_negative, positive
from poold.domain.gpus import GpuSet
from poold.domain.models.hours import check_hours, is_timezone
from poold.domain.models.parts import ServerCall, SleepOverrides, check_base_url, query_of, with_query, words_of
from poold.domain.models.profile import Capability
from poold.domain.models.wildcards import check_aliases
from poold.domain.paths import is_plain_path
from poold.domain.presets import Preset, check_preset
from poold.domain.quotas import Price

log = logging.getLogger(__name__)

HIDDEN = "***"
MAX_REPLICAS = 1000
MAX_HOSTS = 64
HEALTH_PATH = "/health"
AUTO, NONE = "auto", "none"

# A change to one of these fields needs a new engine. The other fields change in place.
_LAUNCH_FIELD_NAMES = """
    alias model_name model_path revision hosts gpu_id tensor_parallel_size gpu_memory_utilization memory_gib exclusive
    max_model_len kv_cache_tokens tool_parser reasoning_parser gpu_layers args env loras engine runtime
    command image health_path sleep_call wake_call url api_key api_key_env headers drop_params
    fake fake_response fake_delay_ms
"""
LAUNCH_FIELDS = frozenset(_LAUNCH_FIELD_NAMES.split())
# Only routers act on these, so one engine can serve two specs that differ in nothing else.
_ROUTER_FIELD_NAMES = """
    served_name aliases description defaults overrides system_prompt capabilities fit_max_tokens shared_cache price
    request_timeout_s fallbacks spill_after_s
"""
ROUTER_FIELDS = frozenset(_ROUTER_FIELD_NAMES.split())


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "~"))


def is_hub_id(text: str) -> bool:
    return checks.is_name(text) and text.count("/") <= 1 and ".." not in text


@frozen(kw_only=True)
class Spec:
    """The values alone, as the engines see them. `ModelSpec` chooses the engine, and checks them against it."""

    alias: str = field(validator=checks.name)
    """The name that clients send as `model`."""
    model_name: str | None = field(
        default=None,
        validator=must_be("a Hugging Face id such as 'org/name' (a path goes in model_path)", is_hub_id),
    )
    """The model on Hugging Face, as in `org/name`."""
    model_path: str | None = field(
        default=None, validator=must_be("an absolute path on the worker's host", is_absolute)
    )
    """A folder or a file on the worker. It wins over `model_name`."""
    revision: str | None = field(default=None, validator=must_be("a branch, a tag or a commit", checks.is_name))
    """A branch, a tag or a commit on Hugging Face."""

    hosts: int = field(default=1, validator=between(1, MAX_HOSTS))
    """The number of hosts that one instance spans."""
    gpu_id: GpuSet | None = None
    """The GPUs to use, as in "0,1". By default poold chooses."""
    tensor_parallel_size: int | None = field(default=None, validator=between(1, 1024))
    """The number of GPUs that share the weights. By default it is the fewest that fit."""
    gpu_memory_utilization: float | None = field(
        default=None, validator=must_be("a fraction above 0 and at most 1", lambda value: 0 < value <= 1)
    )
    """The memory on each GPU, as a fraction of it."""
    memory_gib: float | None = field(default=None, validator=not_negative)
    """The memory on each GPU. By default poold works it out from the model's files."""
    exclusive: bool = False
    """No other instance shares its GPUs, awake or asleep."""

    max_model_len: int | None = field(default=None, validator=positive)
    """In tokens. By default it is the model's own, lowered if that does not fit."""
    kv_cache_tokens: int | None = field(default=None, validator=between(256, 1 << 32))
    """The cache to size for, in place of poold's choice."""
    tool_parser: str = field(default=AUTO, validator=checks.name)
    """One of "auto", "none" or vLLM's names. A flag in `args` wins."""
    reasoning_parser: str = field(default=NONE, validator=checks.name)
    """As `tool_parser`, for a model's thoughts."""
    gpu_layers: int | None = field(default=None, validator=between(0, 9999))
    """For llama.cpp: the rest of the layers run on the CPU. By default all are on the GPUs."""
    args: tuple[str, ...] = ()
    """Further flags for the engine."""
    env: dict[str, str] = field(factory=dict, repr=False)
    """Variables for the engine, such as `HF_TOKEN`. Their values are hidden once stored."""
    loras: dict[str, str] = field(factory=dict, validator=checks.names)
    """LoRA adapters by name, each with its path or Hugging Face id."""
    engine: str
    """The kind of server that runs the model."""
    runtime: str | None = field(default=None, validator=checks.name)
    """One of the engine's `runtimes` in a worker's config."""

    command: tuple[str, ...] = ()
    """The argv of a command's server, in which {port} and {model} are filled in."""
    image: str | None = field(default=None, validator=checks.image)
    """The container image in which the command runs."""
    health_path: str = field(
        default=HEALTH_PATH,
        validator=must_be("a path that begins with /, or empty", re.compile("(/[!-~]*)?").fullmatch),
    )
    """The path that answers once the server is ready. With "", an open port is enough."""
    stop_command: tuple[str, ...] = ()
    """The argv that stops a server which signals may not reach."""
    sleep_call: ServerCall | None = None
    """The POST that frees the server's memory."""
    wake_call: ServerCall | None = None
    """The POST that undoes `sleep_call`."""
    url: str | None = field(default=None, repr=lambda url: repr(url and url.split("?")[0]), validator=check_base_url)
    """The base of a remote service. The values of its query are hidden once stored."""
    api_key: str | None = field(default=None, repr=False, validator=checks.secrets)
    """The key that poold sends to the service."""
    api_key_env: str | None = None
    """The worker's environment variable that holds the key, in place of `api_key`."""
    headers: dict[str, str] = field(factory=dict, repr=False, validator=checks.http_headers)
    """Further headers for the service, in which {key} is filled in. Their values are hidden once stored."""
    drop_params: tuple[str, ...] = ()
    """Members of the request's body that the service does not get."""
    served_name: str | None = field(
        default=None, validator=must_be("1 to 1,000 characters", lambda name: 0 < len(name) <= 1000)
    )
    """The `model` that a command's server or a remote service expects. A * stands for what was asked for."""
    paths: tuple[str, ...] = field(
        default=(),
        validator=must_be("plain paths such as /voices or /api/", lambda paths: all(map(is_plain_path, paths))),
    )
    """What `/upstream` may reach. An entry that ends in a slash is a prefix."""

    aliases: tuple[str, ...] = field(default=(), validator=check_aliases)
    """Further names that clients may send. A * stands for any text, as in `openai/*`."""
    description: str | None = field(
        default=None, validator=must_be("at most 2,000 characters", lambda text: len(text) <= 2000)
    )
    """What `/v1/models` says about the model."""
    defaults: Preset = field(factory=dict, validator=check_preset)
    """Members of the request's body that are set where the client has left them out."""
    overrides: Preset = field(factory=dict, validator=check_preset)
    """Members of the request's body that are always set."""
    system_prompt: str | None = field(
        default=None, validator=must_be("1 to 100,000 characters", lambda text: 0 < len(text) <= 100_000)
    )
    """The system prompt of a chat that brings none."""
    capabilities: tuple[Capability, ...] = ()
    """For `/v1/models`, in place of what poold finds out. Of a command or a remote service it finds out nothing."""
    fit_max_tokens: bool | None = None
    """Lower an output limit that the context cannot hold. By default this is done only on `/v1/messages`."""
    shared_cache: bool = False
    """All callers share cached prefixes. By default each team has its own, as has each made key without a team."""
    price: Price | None = None
    """The cost of a million tokens."""

    min_replicas: int = field(default=1, validator=between(0, MAX_REPLICAS))
    """The instances that stay placed, at any sleep level. With 0, the first request places one."""
    max_replicas: int | None = field(default=None, validator=between(1, MAX_REPLICAS))
    """The most instances that poold places. By default it does not scale for load, and adds spares as it sees fit."""
    always_on: bool = False
    """It never sleeps, and is never evicted."""
    awake_hours: tuple[str, ...] = field(default=(), validator=check_hours)
    """The hours in which it is always on, as in "Mon-Fri 08:00-18:00"."""
    timezone: str | None = field(default=None, validator=must_be("a zone such as Europe/Berlin", is_timezone))
    """The zone of `awake_hours`. By default it is the manager's."""
    priority: int = 0
    """A model with a higher priority keeps its GPU longer."""
    capacity: int = field(default=256, validator=positive)
    """The requests that one instance runs at once. More wait in its queue."""
    worker_id: str | None = field(default=None, validator=checks.name)
    """The only worker that may run it."""
    labels: dict[str, str] = field(factory=dict)
    """The labels that its workers must have."""
    sleep: SleepOverrides = SleepOverrides()
    """Its own values for the keys of `[sleep]`."""
    request_timeout_s: float | None = field(default=None, validator=not_negative)
    """The longest that a request may take. By default it is the router's."""
    fallbacks: tuple[str, ...] = field(default=(), validator=checks.names)
    """The models to ask when this one cannot serve."""
    spill_after_s: float | None = field(default=None, validator=not_negative)
    """A request that has waited this long for a slot or a wake goes to the fallbacks."""

    fake: bool = False
    """A stand-in that needs no GPU runs in place of the engine."""
    fake_response: str | None = None
    """What the fake engine answers."""
    fake_delay_ms: float = field(default=0, validator=not_negative)
    """How long a reply of the fake engine takes."""
    fake_capacity: int | None = field(default=None, validator=positive)
    """`capacity`, for the fake engine."""

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        if str(fields.get("gpu_id")).strip().lower() == "both":
            log.warning('gpu_id = "both" is a legacy spelling; write "0,1".')
        return fields

    @staticmethod
    def respell_input(fields: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(args := fields.get("args"), list | tuple):
            return fields
        return fields | {"args": [word for item in args for word in words_of(item)]}

    @property
    def source(self) -> str:
        """What the engine is told to load."""
        return self.model_path or self.model_name or self.alias

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that a client can ask this model for, the alias first."""
        return self.alias, *self.loras, *self.aliases

    @property
    def hub_id(self) -> str | None:
        """`model_name` without its quantisation."""
        return self.model_name and self.model_name.partition(":")[0]

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)

    def differences_from(self, other: "Spec") -> tuple[str, ...]:
        return tuple(name for name in fields_dict(Spec) if getattr(self, name) != getattr(other, name))

    def launch_hash(self) -> str:
        fields = codec.write_briefly(self)
        launch = {name: value for name, value in fields.items() if name in LAUNCH_FIELDS}
        return _digest(launch if self.sleep.enabled else launch | {"sleep": False})

    def base_hash(self) -> str:
        """The launch hash without the adapters, which some engines can change while they run."""
        return (evolve(self, loras={}) if self.loras else self).launch_hash()

    def at_commit(self, commit: str | None) -> Self:
        return evolve(self, revision=commit) if commit and not self.model_path else self

    def spec_hash(self) -> str:
        return _digest(codec.write_briefly(self))

    def env_hash(self) -> str:
        return _digest(self.env)

    def without_secrets(self) -> Self:
        return self._with_secrets(lambda _: HIDDEN)

    def with_secrets_of(self, known: "Spec") -> Self:
        """Restores the values that a client read as hidden and has sent back unchanged."""
        own, real = self.secrets(), known.secrets()
        return self._with_secrets(lambda at: real.get(at, HIDDEN) if own[at] == HIDDEN else own[at])

    def secrets(self) -> dict[str, str]:
        """By their paths, such as `env.HF_TOKEN`."""
        found = {f"env.{name}": value for name, value in self.env.items()}
        found |= {f"headers.{name}": value for name, value in self.headers.items()}
        found |= {f"url.{name}": value for name, value in query_of(self.url).items()}
        for at, call in (("sleep_call", self.sleep_call), ("wake_call", self.wake_call)):
            found |= {f"{at}.headers.{name}": value for name, value in call.headers.items()} if call else {}
        return found | {"api_key": self.api_key} if self.api_key else found

    def _with_secrets(self, value_at: Callable[[str], str]) -> Self:
        def changed(at: str, call: ServerCall | None) -> ServerCall | None:
            return call and evolve(call, headers={name: value_at(f"{at}.headers.{name}") for name in call.headers})

        return evolve(
            self,
            env={name: value_at(f"env.{name}") for name in self.env},
            headers={name: value_at(f"headers.{name}") for name in self.headers},
            url=self.url and with_query(self.url, {name: value_at(f"url.{name}") for name in query_of(self.url)}),
            api_key=self.api_key and value_at("api_key"),
            sleep_call=changed("sleep_call", self.sleep_call),
            wake_call=changed("wake_call", self.wake_call),
        )

    def hide_secrets(self, text: str) -> str:
        # Short values such as "1" are not secrets, and masking them would garble the text.
        for value in (each.removeprefix("Bearer ") for each in self.secrets().values()):
            if len(value) >= 8:
                text = text.replace(value, HIDDEN)
        return text


def alias_for(source: str) -> str:
    """The name under which a Hub id or a path is served, when no other is given."""
    return re.sub(r"[^\w.:@+-]", "-", PurePosixPath(source).name) if is_absolute(source) else source


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()[:16]

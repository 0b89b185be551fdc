"""Every setting with its default. Each class is one table of the config file."""

import ipaddress
import logging
import re
import socket
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from attrs import Factory, field, frozen
from yarl import URL

from poold.config.oidc import OidcConfig
from poold.config.telemetry import AuditConfig, LogConfig, TracingConfig, WebhookConfig
from poold.domain import checks
from poold.domain.access import ImportedKey
from poold.domain.checks import FieldError, must_be, not_negative, positive
from poold.domain.gpus import GpuSet
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.engines.registry import ENGINES
from poold.models.spec import ModelSpec

log = logging.getLogger(__name__)

T = TypeVar("T")

LOCAL_HOST = "127.0.0.1"
ENGINE_TABLES = {name: engine.table for name, engine in ENGINES.items() if engine.table}


class Role(StrEnum):
    ROUTER = "router"
    MANAGER = "manager"
    WORKER = "worker"


class Standing(StrEnum):
    """How a daemon has got a certificate from the pool's own CA."""

    JOINED = "joined"
    """By invitation. It may be that host, and nothing more."""
    TRUSTED = "trusted"
    """As a manager, or with the cluster token."""


def _is_host(text: str) -> bool:
    try:
        return bool(ipaddress.ip_address(text))
    except ValueError:
        return not re.search(r"[\s:/@?#\[\]]", text)


_host = must_be("a name or an address alone, with no scheme, port or brackets", _is_host)


@frozen(kw_only=True)
class NodeConfig:
    id: str = field(factory=socket.gethostname, validator=checks.name)
    state_dir: str = ""
    host: str = field(default=LOCAL_HOST, validator=_host)
    advertise_host: str | None = field(default=None, validator=_host)
    drain_timeout_s: float = field(default=30, validator=not_negative)
    insecure: bool = False


@frozen(kw_only=True)
class RouterConfig:
    host: str | None = field(default=None, validator=_host)
    port: int = field(default=8000, validator=checks.port)
    api_keys: tuple[str, ...] = field(default=(), repr=False, validator=checks.secrets)
    admin_key: str | None = field(default=None, repr=False, validator=checks.secrets)
    queue_timeout_s: float = field(default=600, validator=positive)
    request_timeout_s: float = field(default=0, validator=not_negative)
    keep_alive_s: float = field(default=45, validator=not_negative)
    """A stream that is silent for this long gets its headers and keep-alives. 0 sends none."""
    client_stall_timeout_s: float = field(default=60, validator=positive)
    max_body_mb: float = field(default=128, validator=positive)
    max_queued_mb: float = field(default=1024, validator=positive)
    """For all that requests make a daemon hold: their bodies, and the replies that slow clients have not read."""
    resume_memory_mb: float = field(default=128, validator=not_negative)
    """The memory for the text that is kept to resume broken streams. 0 turns resuming off."""
    prefix_affinity: bool = True
    probe_timeout_s: float = field(default=5, validator=positive)
    """If a worker with requests does not answer probes for this long, its requests are sent elsewhere."""
    open_metrics: bool = False
    trusted_proxies: tuple[str, ...] = field(default=(), validator=checks.networks)
    """Only these may name the client in X-Forwarded-For."""
    public_url: str | None = field(default=None, validator=checks.http_url)
    """Where browsers and clients reach the pool."""
    cors_origins: tuple[str, ...] = field(
        default=(),
        validator=must_be(
            'origins as a browser sends them, such as "https://chat.example.com" with no path, or "*"',
            lambda origins: all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", each) for each in origins),
        ),
    )

    @property
    def public_origin(self) -> str | None:
        """`public_url` as a browser sends it, without a path."""
        return self.public_url and str(URL(self.public_url).origin())


@frozen(kw_only=True)
class ManagerConfig:
    host: str | None = field(default=None, validator=_host)
    port: int = field(default=9000, validator=checks.port)
    etcd: tuple[str, ...] = ()
    etcd_prefix: str = "/poold"
    etcd_user: str | None = None
    etcd_password: str | None = field(default=None, repr=False)
    scale_up_after_s: float = field(default=2, validator=not_negative)
    scale_down_after_s: float = field(default=120, validator=not_negative)


@frozen(kw_only=True)
class GpuPorts:
    """The first engine port for each GPU: by a rule, or from a map."""

    base_port: int | None = field(default=None, validator=checks.port)
    port_offset: int = field(default=1, validator=not_negative)
    by_gpu: dict[str, int] = field(
        factory=dict,
        validator=must_be("ports from 1 to 65535", lambda ports: all(0 < p < 65536 for p in ports.values())),
    )

    @staticmethod
    def respell(fields: dict[str, Any]) -> dict[str, Any]:
        rule, by_gpu = {}, {}
        for key, value in fields.items():
            if not re.fullmatch(r"both|(gpu)?[0-9]{1,4}(, ?[0-9]{1,4})*", key):
                rule[key] = value
                continue
            gpus = str(GpuSet.parse(key.removeprefix("gpu")))
            if not key[0].isdigit():
                log.warning('%s in worker.gpu_ports is a legacy spelling; write "%s".', key, gpus)
            by_gpu[gpus] = value
        return {"by_gpu": by_gpu} | rule

    def first_for(self, gpus: GpuSet) -> int | None:
        if not gpus:
            return None
        by_rule = self.base_port and self.base_port + gpus[0] * self.port_offset
        return self.by_gpu.get(str(gpus)) or self.by_gpu.get(str(gpus[0])) or by_rule


_ENGINE_PORTS = 8001, 8999


def _has_no_ports_of_its_own(worker: "WorkerConfig") -> bool:
    return worker.engine_ports == _ENGINE_PORTS and worker.gpu_ports == GpuPorts()


@frozen(kw_only=True)
class WorkerConfig:
    host: str | None = field(default=None, validator=_host)
    port: int = field(default=7000, validator=checks.port)
    engine_ports: tuple[int, ...] = field(
        default=_ENGINE_PORTS,
        validator=must_be(
            "the first and the last port, such as [8001, 8999]",
            lambda ports: len(ports) == 2 and 0 < ports[0] <= ports[1] < 65536,
        ),
    )
    gpu_ports: GpuPorts = GpuPorts()
    engine_sockets: bool = Factory(_has_no_ports_of_its_own, takes_self=True)
    """Engines listen on Unix sockets in a private folder. Otherwise each gets a port and a key."""
    start_timeout_s: float = field(default=1800, validator=positive)
    stop_timeout_s: float = field(default=10, validator=not_negative)
    """The time between SIGTERM and SIGKILL."""
    hang_timeout_s: float = field(default=120, validator=positive)
    crash_limit: int = field(default=5, validator=positive)
    crash_cooldown_s: float = field(default=600, validator=positive)
    restart_backoff_s: float = field(default=1, validator=not_negative)
    """The pause before the first restart. It doubles with each further crash."""
    max_queue: int = field(default=1024, validator=not_negative)
    max_log_mb: float = field(default=20, validator=positive)
    reserve_gib: float = field(default=0.5, validator=not_negative)
    sleep_ram_gib: float | None = field(default=None, validator=not_negative)
    weights_limit_gib: float | None = field(default=None, validator=not_negative)
    copy_mb_per_s: float = field(default=1000, validator=must_be("1 or more", lambda rate: rate >= 1))
    simulated_gpus: tuple[float, ...] = field(
        default=(),
        validator=must_be("sizes in GiB, each 0.1 or more", lambda sizes: min(sizes, default=1) >= 0.1),
    )
    labels: dict[str, str] = field(factory=dict)


@frozen(kw_only=True)
class ClusterConfig:
    managers: tuple[str, ...] = ()
    token: str | None = field(default=None, repr=False, validator=checks.secrets)
    heartbeat_interval_s: float = field(default=30, validator=positive)
    heartbeat_timeout_s: float = field(default=60, validator=positive)

    def __attrs_post_init__(self) -> None:
        if self.heartbeat_timeout_s <= self.heartbeat_interval_s:
            problem = f"must be longer than heartbeat_interval_s, which is {self.heartbeat_interval_s:g}"
            raise FieldError("heartbeat_timeout_s", problem)


@frozen(kw_only=True)
class TlsConfig:
    cert: str | None = None
    key: str | None = None
    ca: str | None = None

    def __attrs_post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise FieldError("key" if self.cert else "cert", "is required, since HTTPS needs both cert and key")

    @property
    def scheme(self) -> str:
        return "https" if self.cert else "http"


@frozen(kw_only=True)
class SleepConfig:
    level1_after_s: float = field(default=300, validator=not_negative)
    level2_after_s: float = field(default=1800, validator=not_negative)
    unload_after_s: float | None = field(default=None, validator=not_negative)
    """By default it is 2 hours, or 26 for a model that can wait at level 2."""
    min_awake_s: float = field(default=10, validator=not_negative)
    pause_after_s: float = field(default=10, validator=not_negative)
    """How long a model that must yield may finish its requests, before the rest are paused. 0 never pauses."""
    priority_hold_s: float = field(default=30, validator=not_negative)
    """How long after its last request a model keeps its GPU against models of a lower priority."""


@frozen(kw_only=True)
class ContainersConfig:
    command: tuple[str, ...] = ()
    """By default docker, or else podman."""
    args: tuple[str, ...] = ()
    """Further flags for each run."""


@frozen(kw_only=True)
class BatchConfig:
    dir: str | None = None
    """By default it is in `state_dir`. Several managers must share one."""
    max_file_mb: float = field(default=200, validator=positive)
    max_lines: int = field(default=50_000, validator=positive)
    max_total_gb: float = field(default=20, validator=positive)
    keep_days: float = field(
        default=30, validator=checks.must_be("above 0 and at most 36,500", lambda days: 0 < days <= 36_500)
    )
    quiet_s: float = field(default=60, validator=not_negative)


@frozen(kw_only=True)
class ResponsesConfig:
    keep_days: float = field(default=7, validator=checks.between(0, 36_500))
    dir: str | None = None
    """By default it is in `state_dir`. Hosts may share one."""
    max_total_gb: float = field(default=10, validator=positive)
    """For each host."""


@frozen(kw_only=True)
class HistoryConfig:
    keep_days: float = field(default=30, validator=checks.between(0, 36_500))
    """For single requests. Hourly totals are kept for 400 days."""
    max_gb: float = field(default=5, validator=positive)


def _with_engine_tables(cls: type[T]) -> type[T]:
    """Declares a field for each engine's table, before `containers`."""
    own = list(cls.__annotations__.items())
    at = list(cls.__annotations__).index("containers")
    cls.__annotations__ = dict([*own[:at], *ENGINE_TABLES.items(), *own[at:]])
    for name, table in ENGINE_TABLES.items():
        setattr(cls, name, table())
    return cls


@frozen(kw_only=True)
@_with_engine_tables
class Settings:
    """The tables of the file."""

    node: NodeConfig = field(factory=NodeConfig)
    router: RouterConfig = RouterConfig()
    manager: ManagerConfig = ManagerConfig()
    worker: WorkerConfig = WorkerConfig()
    cluster: ClusterConfig = ClusterConfig()
    tls: TlsConfig = TlsConfig()
    oidc: OidcConfig = OidcConfig()
    sleep: SleepConfig = SleepConfig()
    containers: ContainersConfig = ContainersConfig()
    batch: BatchConfig = BatchConfig()
    responses: ResponsesConfig = ResponsesConfig()
    history: HistoryConfig = HistoryConfig()
    audit: AuditConfig = AuditConfig()
    log: LogConfig = LogConfig()
    webhook: WebhookConfig = WebhookConfig()
    tracing: TracingConfig = TracingConfig()
    models: dict[str, ModelSpec] = field(factory=dict)
    splits: dict[str, Split] = field(factory=dict)
    teams: dict[str, Team] = field(factory=dict)
    keys: dict[str, ImportedKey] = field(factory=dict)

    def __attrs_post_init__(self) -> None:
        holders: dict[str, str] = {}
        for name, key in self.keys.items():
            if key.sha256 is None:
                raise FieldError("keys", f"gives {name!r} no sha256. Make it with: printf %s SECRET | sha256sum")
            if holders.setdefault(key.sha256, name) != name:
                raise FieldError("keys", f"gives {holders[key.sha256]!r} and {name!r} the same sha256")
        taken = {*self.models, *self.splits}
        for alias, spec in self.models.items():
            for name in taken.intersection(spec.names[1:]):
                where = f"the {'loras' if name in spec.loras else 'aliases'} of {alias!r}"
                problem = f"uses {name!r} twice: in {where}, and for another model, adapter or split"
                raise FieldError("models", f"{problem}. Rename one")
            taken.update(spec.names)


@frozen(kw_only=True)
class Config(Settings):
    origin: str = "the command line"
    """The config file's path, for messages."""
    standing: Standing | None = None
    """It follows from the `identity_file` that exists."""

    @property
    def has_joined(self) -> bool:
        return self.standing is Standing.JOINED

    def identity_file(self, standing: Standing) -> Path:
        return self.state_dir / f"{standing}-host.pem"

    @property
    def state_dir(self) -> Path:
        return Path(self.node.state_dir)

    @property
    def engine_tables(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ENGINE_TABLES}

    @property
    def has_definitions(self) -> bool:
        return bool(self.models or self.splits or self.teams or self.keys)

    @property
    def simulated_gpus_dir(self) -> Path:
        return self.state_dir / "simulated-gpus"

    @property
    def token(self) -> str | None:
        return None if self.has_joined else self.cluster.token or self.router.admin_key

    def batch_dir(self, store_id: str) -> Path:
        """Pools that are given the same folder must not take each other's files for abandoned ones."""
        return Path(self.batch.dir or self.state_dir / "batch") / store_id

    def address_of(self, role: Role) -> tuple[str, int]:
        table: RouterConfig | ManagerConfig | WorkerConfig = getattr(self, role)
        # The hosts of a pool with its own CA must reach each other. Only their certificates get in from outside.
        opens = self.standing and role is not Role.ROUTER and not table.host and self.node.host == LOCAL_HOST
        return "0.0.0.0" if opens else self.named_host(role), table.port

    def named_host(self, role: Role) -> str:
        """Where the role listens for callers that have no certificate of the pool."""
        host: str | None = getattr(self, role).host
        return host or self.node.host

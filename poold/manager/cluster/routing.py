"""Makes the route table, and hands routers what has changed in it."""

import secrets
from collections import OrderedDict, deque
from collections.abc import Sequence

from attrs import asdict, evolve

from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.models.level import Level
from poold.domain.models.profile import Profile, common
from poold.engines.registry import rules_named
from poold.manager.state.records import ModelRecord
from poold.models.instance import InstanceReport, Status
from poold.telemetry.events import EventFeed
from poold.util.tasks import ChangeSignal
from poold.wire.protocol import PROTOCOL
from poold.wire.routes import CanaryRoute, Policy, PolicyChange, Readiness, Route, RouteQuery, RouteUpdate, Target

_LONGEST_WAIT_S = 30
_CHANGES_KEPT = 20_000
_POLICIES_KEPT = 8
_UNKNOWN = Profile()


def serving(record: ModelRecord | None, instances: Sequence[InstanceReport], store_id: str) -> list[InstanceReport]:
    """The instances that may get the model's requests. One of another owner must have the same launch spec."""
    if record is None:
        return [each for each in instances if each.owner != store_id]
    own = (each for each in instances if each.owner == store_id or each.launch_hash == record.launch_hash)
    return [each for each in own if not record.is_canary(each)]


def route_of(
    alias: str,
    record: ModelRecord | None,
    instances: Sequence[InstanceReport],
    replicas: int,
    why_none: PoolError | None,
    profile: Profile = _UNKNOWN,
) -> Route | None:
    usable = (each for each in instances if (not each.leaving or each.still_serving) and not each.follows)
    # A request would wait for the whole copy of a spare's weights, though a replica could start meanwhile.
    staying = sorted((each for each in usable if not (each.spare and each.is_fetching)), key=_readiness)
    if record is None and not staying:
        return None
    targets = tuple(
        Target(
            id=each.id,
            worker_id=each.worker_id,
            readiness=_readiness(each),
            capacity=each.capacity,
            engine=each.engine,
            rivals=each.rivals,
            holdup=each.holdup,
            contested=each.contested,
            sleeps_deeply=each.sleep_level is Level.SLEEP_2,
            loras=each.loras,
            spare=record is not None and place >= max(replicas, 1),
        )
        for place, each in enumerate(staying)
    )
    resumable = all(rules_named(each.engine).can_resume_streams for each in instances)
    if record is None:
        first = staying[0]
        return Route(
            alias=alias,
            engine=first.engine,
            targets=targets,
            created_at=first.created_at,
            loras=first.loras,
            resumable=resumable,
            profile=profile,
        )
    if record.stopped:
        targets = ()
    hopeless = why_none is not None and (record.stopped or why_none.code is not Code.MODEL_NOT_READY)
    return Route(
        alias=alias,
        engine=record.spec.engine,
        targets=targets,
        created_at=record.created_at,
        loras=tuple(record.spec.loras),
        fallbacks=record.spec.fallbacks,
        aliases=record.spec.aliases,
        description=record.spec.description,
        served_name=record.spec.served_name,
        defaults=record.spec.defaults,
        overrides=record.spec.overrides,
        system_prompt=record.spec.system_prompt,
        profile=profile,
        fit_max_tokens=record.spec.fit_max_tokens,
        shared_cache=record.spec.shared_cache,
        price=record.spec.price,
        paths=record.spec.paths,
        spill_after_s=record.spec.spill_after_s,
        marks_stream_ends=not rules_named(record.spec.engine).is_foreign,
        request_timeout_s=record.spec.request_timeout_s,
        resumable=resumable and rules_named(record.spec.engine).can_resume_streams,
        why_none=why_none.message if why_none and not targets else None,
        refusal=why_none.code if why_none and hopeless and not targets else None,
    )


def with_canary_route(route: Route, record: ModelRecord, instances: Sequence[InstanceReport]) -> Route:
    """`instances` are the canary's own."""
    if (canary := record.running_canary) is None:
        return route
    profile = common([each.profile for each in instances if each.profile])
    tried = route_of(route.alias, record.candidate, instances, len(instances), None, profile)
    assert tried
    if canary.shares_engines:
        tried = evolve(tried, targets=route.targets, profile=route.profile)
    fields = asdict(tried, recurse=False)
    return evolve(route, canary=CanaryRoute(**fields, round=canary.round, percent=canary.percent, mirror=canary.mirror))


def _readiness(instance: InstanceReport) -> Readiness:
    if instance.status is Status.ERROR or instance.stranded or instance.is_failing:
        return Readiness.FAILED
    if instance.status is Status.STARTING:
        return Readiness.STARTING
    if instance.sleep_level is Level.UNLOADED:
        return Readiness.UNLOADED
    return Readiness.AWAKE if instance.sleep_level is Level.ACTIVE else Readiness.ASLEEP


class RouteFeed:
    def __init__(self, events: EventFeed) -> None:
        self._events = events
        self._epoch = secrets.token_hex(6)
        self._version = 1
        self._routes: dict[str, Route] = {}
        self._changed_at: OrderedDict[str, int] = OrderedDict()
        self._complete_since = 1
        """A router that is further behind than this gets the whole table."""
        self._workers: tuple[int, dict[str, str]] = (1, {})
        self._policies = deque([(1, Policy())], _POLICIES_KEPT)
        self._settled = False
        self._changes = ChangeSignal()

    def set_route(self, alias: str, route: Route | None) -> None:
        if (before := self._routes.get(alias)) == route:
            return
        if before and route and bool(before.why_down) != bool(route.why_down):
            self._tell_splits(route)
        if route is None:
            del self._routes[alias]
        else:
            self._routes[alias] = route
        self._changed_at[alias] = self._advance()
        self._changed_at.move_to_end(alias)
        if len(self._changed_at) > _CHANGES_KEPT:
            self._complete_since = max(self._complete_since, self._changed_at.popitem(last=False)[1])

    def why_down(self, alias: str) -> str | None:
        return route.why_down if (route := self._routes.get(alias)) else None

    def _tell_splits(self, route: Route) -> None:
        for split in self._policies[-1][1].splits.values():
            if any(map(split.targets.get, (route.alias, *route.aliases, *route.loras))):
                kind = EventKind.TARGET_SKIPPED if route.why_down else EventKind.TARGET_RESTORED
                state = f"cannot serve. {route.why_down}" if route.why_down else "serves again."
                self._events.emit(kind, f"{route.alias} of the split {split.name} {state}", model=route.alias)

    def set_workers(self, urls: dict[str, str]) -> None:
        if urls != self._workers[1]:
            self._workers = self._advance(), urls

    @property
    def policy(self) -> Policy:
        return self._policies[-1][1]

    def set_policy(self, policy: Policy) -> None:
        if policy != self.policy:
            self._policies.append((self._advance(), policy))

    def settle(self) -> None:
        if not self._settled:
            self._settled, self._complete_since = True, self._advance()

    def close(self) -> None:
        self._changes.announce()

    async def since(self, query: RouteQuery) -> RouteUpdate:
        if (query.epoch, query.version) == (self._epoch, self._version) and query.wait_s > 0:
            await self._changes.next(min(query.wait_s, _LONGEST_WAIT_S))
        whole = query.epoch != self._epoch or not self._complete_since <= query.version <= self._version
        seen = 0 if whole else query.version
        routes: dict[str, Route | None] = dict(self._routes) if whole else {}
        for alias, version in () if whole else reversed(self._changed_at.items()):
            if version <= seen:
                break
            routes[alias] = self._routes.get(alias)
        policy = self.policy
        held = next((each for version, each in reversed(self._policies) if version <= seen), None)
        is_partial = held is not None and held is not policy and query.protocol >= PROTOCOL
        return RouteUpdate(
            epoch=self._epoch,
            version=self._version,
            whole=whole,
            routes=routes,
            workers=self._workers[1] if self._workers[0] > seen else None,
            policy=None if is_partial or held is policy else policy,
            policy_change=PolicyChange.between(held, policy) if held and is_partial else None,
            settled=self._settled,
        )

    def _advance(self) -> int:
        self._version += 1
        self._changes.announce()
        return self._version

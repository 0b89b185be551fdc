"""The operations on the weights that the hosts hold."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

from attrs import evolve

from poold.domain import codec
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, invalid, no_such
from poold.domain.models.spec import is_absolute
from poold.domain.models.weights import HeldWeights, WeightsReferences, WeightsRemoval
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.placement import Site
from poold.manager.state.records import ModelRecord
from poold.manager.state.registry import Registry
from poold.models.spec import ModelSpec
from poold.util.units import gib
from poold.weights.references import references_in
from poold.wire import operations as ops
from poold.wire.fleet import (
    DOWNLOAD_TURN_S,
    DownloadClaim,
    DownloadTurn,
    PullCancel,
    WeightsList,
    WeightsQuery,
    WeightsReply,
    WeightsRequest,
)
from poold.wire.messages import Nothing

_RequestT = TypeVar("_RequestT")
_PULL_LASTS_S = 86400


class Weights:
    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._controller = controller
        self._turns: dict[str, tuple[DownloadClaim, float]] = {}
        """By model: the one download from the Hub, and when its claim ends."""
        self._pulled: dict[str, float] = {}
        """Hub ids and paths, each with the time until which hosts may copy it."""

    async def list_weights(self, query: WeightsQuery) -> WeightsList:
        found = await self._ask(self._sites(query), ops.HELD_WEIGHTS, Nothing())
        named = (await self.references(Nothing())).fetched
        known = {*self._registry.models, *self._controller.fleet.models()}

        def with_models(row: HeldWeights) -> HeldWeights:
            defined = *named.get(row.source, ()), *named.get(f"{row.source}@{row.revision}", ())
            return evolve(row, models=tuple(sorted(known.intersection(row.models).union(defined))))

        rows = sorted(map(with_models, found.weights), key=lambda row: (row.worker_id, -row.bytes, row.source))
        return evolve(found, weights=tuple(rows))

    async def pull(self, request: WeightsRequest) -> WeightsReply:
        if record := self._registry.models.get(request.source):
            spec = record.spec.at_commit(request.revision or record.commit)
        else:
            fields = {"alias": request.source, "model_name": request.source, "revision": request.revision}
            spec = codec.read_strictly(fields, ModelSpec)
        if not spec.files.exists or (spec.is_from_hub and spec.rules.is_foreign):
            raise invalid(f"{request.source!r} has no files that poold knows, so there is nothing to get.", "source")
        if spec.model_path and not record:
            raise invalid("A path is copied only for a model. Give that model's alias.", "source")
        self._pulled |= dict.fromkeys(spec.files.names, time.monotonic() + _PULL_LASTS_S)
        sites = self._sites(request)
        if not request.worker_id:
            sites = [site for site in sites if not site.mismatch(record.spec if record else spec)]
        begun = await self._ask(sites, ops.FETCH_WEIGHTS, spec)
        if not begun.weights:
            raise PoolError(
                Code.WORKER_UNAVAILABLE, " ".join([f"No host can download {spec.source}.", *begun.warnings])
            )
        message = f"{spec.source} is being downloaded on {', '.join(each.worker_id for each in begun.weights)}."
        return WeightsReply(message=message, weights=begun.weights, warnings=begun.warnings)

    async def cancel(self, request: PullCancel) -> WeightsReply:
        record = self._registry.models.get(request.source)
        request = evolve(request, source=record.spec.source if record else request.source)
        ended = await self._ask(self._sites(request), ops.END_FETCH, request)
        if not ended.weights:
            missing = f"No host is pulling {shown(request.source)}. To end the download of a model's start, stop it."
            raise PoolError(Code.NOT_FOUND, " ".join([missing, *ended.warnings]))
        what = "cancelled" if any(each.progress for each in ended.weights) else "dismissed"
        hosts = ", ".join(dict.fromkeys(each.worker_id for each in ended.weights))
        message = f"The download of {request.source} on {hosts} is {what}."
        return WeightsReply(message=message, weights=ended.weights, warnings=ended.warnings)

    async def remove(self, request: WeightsRequest) -> WeightsReply:
        record = self._registry.models.get(request.source)
        source = ((record and record.spec.hub_id) or request.source).partition(":")[0]
        removal = WeightsRemoval(source=source, revision=request.revision)
        removed = await self._ask(self._sites(request), ops.DROP_WEIGHTS, removal)
        held = (await self.list_weights(request)).weights
        kept = [
            _why_kept(each)
            for each in held
            if each.source == source and (each.revision or "").startswith(request.revision or "")
        ]
        if kept and not removed.weights:
            raise PoolError(Code.FORBIDDEN, " ".join([*kept, *removed.warnings]))
        if not removed.weights:
            hint = did_you_mean(source, {each.source for each in held})
            raise PoolError(Code.NOT_FOUND, " ".join([f"No host holds {shown(source)}.{hint}", *removed.warnings]))
        return _freed(removed, kept)

    async def prune(self, query: WeightsQuery) -> WeightsReply:
        named = await self.references(Nothing())
        removal = WeightsRemoval(keep=tuple(named.fixed | named.fetched))
        return _freed(await self._ask(self._sites(query), ops.DROP_WEIGHTS, removal))

    async def references(self, _: Nothing) -> WeightsReferences:
        named = await asyncio.to_thread(_references_of, list(self._registry.models.values()))
        self._pulled = {name: until for name, until in self._pulled.items() if until > time.monotonic()}
        return evolve(named, shared=(*(name for name in named.fetched if not is_absolute(name)), *self._pulled))

    async def claim(self, claim: DownloadClaim) -> DownloadTurn:
        now, sites = time.monotonic(), self._controller.fleet.sites
        peers = {name: site.report.worker_url for name, site in sites.items() if name != claim.worker_id}
        self._turns = {source: each for source, each in self._turns.items() if each[1] > now}
        if claim.source:
            holder, _ = self._turns.get(claim.source, (claim, now))
            if holder.token != claim.token:
                return DownloadTurn(peers=peers, taken_by=holder.worker_id)
            self._turns[claim.source] = claim, now if claim.is_done else now + DOWNLOAD_TURN_S
        return DownloadTurn(peers=peers)

    def _sites(self, query: WeightsQuery) -> list[Site]:
        sites = self._controller.fleet.sites
        if query.worker_id and query.worker_id not in sites:
            raise no_such("worker", query.worker_id, sites)
        return [site for site in sites.values() if query.worker_id in (None, site.id)]

    async def _ask(
        self, sites: list[Site], operation: ops.Operation[_RequestT, WeightsList], request: _RequestT
    ) -> WeightsList:
        async def ask(worker_id: str) -> WeightsList:
            try:
                reply = await self._controller.worker(worker_id).call(operation, request)
            except PoolError as error:
                return WeightsList(warnings=(f"{worker_id} is left out. {error.message}",))
            return WeightsList(weights=tuple(evolve(each, worker_id=worker_id) for each in reply.weights))

        replies = await asyncio.gather(*(ask(site.id) for site in sites))
        return WeightsList(
            weights=tuple(row for each in replies for row in each.weights),
            warnings=tuple(warning for each in replies for warning in each.warnings),
        )


def _references_of(records: Iterable[ModelRecord]) -> WeightsReferences:
    """A rollback can return to any version that is kept."""
    fixed: dict[str, tuple[str, ...]] = {}
    fetched: dict[str, tuple[str, ...]] = {}
    for record in records:
        named = {name for each in record.known_versions for name in each.spec.files.at(each.commit)}
        in_words = {name for each in record.known_versions for name in references_in(each.spec)}
        for table, names in ((fixed, in_words), (fetched, named)):
            for name in names:
                table[name] = *table.get(name, ()), record.defined.alias
    return WeightsReferences(fixed=fixed, fetched=fetched)


def _why_kept(row: HeldWeights) -> str:
    if row.in_use or row.progress:
        user = ", ".join(map(repr, row.models)) or ("a download" if row.progress else "a host that shares the cache")
        return (
            f"{row.worker_id} keeps {row.source}, since {user} needs it. Stop that, or remove it if it names the files."
        )
    return f"{row.worker_id} keeps {row.source}, since poold has not downloaded it. `hf cache rm` removes it."


def _freed(removed: WeightsList, kept: Iterable[str] = ()) -> WeightsReply:
    size = gib(sum(each.bytes for each in removed.weights))
    sources = ", ".join(dict.fromkeys(each.source for each in removed.weights))
    message = f"{size} of weights removed: {sources}." if sources else "Nothing to remove."
    return WeightsReply(message=message, weights=removed.weights, warnings=(*kept, *removed.warnings))

"""A manager during one term. Its state is built from the store and the workers, and dropped when the term ends."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import cast

from attrs import evolve

from poold.config.schema import Config
from poold.manager.api.fanout import Fanout
from poold.manager.api.keys import Keys
from poold.manager.api.models import Models
from poold.manager.api.overview import Overview
from poold.manager.api.people import People
from poold.manager.api.spending import Spending
from poold.manager.api.splits import Splits
from poold.manager.api.submissions import Submissions
from poold.manager.api.teams import Teams
from poold.manager.api.updates import Updates
from poold.manager.api.usage import StoredUsage
from poold.manager.api.weights import Weights
from poold.manager.backup import Backups
from poold.manager.canaries.evidence import Evidence
from poold.manager.canaries.operations import Canaries
from poold.manager.cluster.controller import Controller
from poold.manager.cluster.membership import Membership
from poold.manager.cluster.shares import Shares
from poold.manager.cluster.timeline import Timeline
from poold.manager.history.changes import announce_change
from poold.manager.history.service import PoolHistory
from poold.manager.hosts.confinement import Confinement
from poold.manager.hosts.invites import Invites
from poold.manager.oversight import Oversight
from poold.manager.state.audit import FROM_A_FILE, Cause
from poold.manager.state.definitions import merge
from poold.manager.state.policy import missing_secrets, policy_of
from poold.manager.state.registry import Change, Registry
from poold.store.archive import Archive
from poold.store.base import Store
from poold.telemetry.events import EventFeed
from poold.util.tasks import Tasks
from poold.wire import messages as m
from poold.wire import operations as ops
from poold.wire.access.roles import CALLER
from poold.wire.daemons import Submission
from poold.wire.protocol import FEATURES_OF_0_1, PROTOCOL, ManagerProtocol
from poold.wire.routes import RouteQuery, RouteUpdate
from poold.wire.term import Term
from poold.wire.views import EventSearch

_TICK_S = 0.5


class Leader(ops.Service):
    def __init__(
        self,
        config: Config,
        store: Store,
        term: Term,
        events: EventFeed,
        connect: Callable[[str, str], ops.Peer],
        archive: Archive,
        url: str,
    ) -> None:
        super().__init__()
        self._archive = archive
        self._timeline = Timeline(archive.add)
        self._config = config
        self._term = term
        self._closing = ExitStack()
        self._events = events
        self._connect = connect
        self.tasks = Tasks()
        """These end with the term."""
        self.registry = Registry(store, self.tasks, self._follow, lambda rows: self._spending.add(rows))
        self._oversight = Oversight(self.registry)
        self._invites = Invites(self.registry, lambda: self.controller.config, url)
        self._confinement = Confinement(self.registry, config, self._invites, self.call)
        self._policy_of_commit = -1
        events.listeners.append(self._timeline.explain)
        self.registry.audit.listeners.append(partial(announce_change, events))

    async def start(self) -> None:
        registry, events, tasks = self.registry, self._events, self.tasks
        await registry.load()
        self.controller = controller = Controller(
            self._config, self._term, registry, events, self._connect, tasks, self._timeline, self._reconciled
        )
        self._closing.callback(controller.feed.close)
        self._membership = membership = Membership(registry, controller, events, self._connect, tasks)
        self.models = Models(registry, controller, events)
        self._evidence = Evidence(registry, controller, events, tasks)
        self._spending = Spending(registry, events)
        self._people = People(registry, lambda: controller.config.oidc, self._spending)
        self._updates = Updates(registry, controller, self.models, membership.list_workers, events, tasks)
        await self._spending.load(policy_of(registry, self._people.rules()).allowances)
        self._serve()
        self._invites.publish()
        self._publish_policy()
        registry.edit_later(partial(missing_secrets, registry))
        # A large submission is stored in several steps, and the last leader may have died between them.
        registry.edit_later(lambda: merge(registry, registry.submissions, time.time())[0])
        tasks.spawn(self._people.follow_config())
        tasks.spawn(self._spending.complete_totals())
        controller.mark_all_due()
        controller.reconcile_due()

        async def tick() -> None:
            membership.tick(_TICK_S)
            controller.tick()

        self.tasks.spawn(membership.ask_known_workers())
        self.tasks.spawn(controller.run())
        self.tasks.every(_TICK_S, tick)

    async def call(self, operation: ops.Operation[ops.RequestT, ops.ReplyT], request: ops.RequestT) -> ops.ReplyT:
        if host := CALLER.get().host:
            return cast(ops.ReplyT, await self._confinement.call(host, operation, request))
        if not operation.is_for_daemons:
            return await self._oversight.run(operation, request, self._call)
        if isinstance(request, Submission):
            with self.registry.audit.caused_by(Cause(request.place, FROM_A_FILE)):
                return await self._call(operation, request)
        return await self._call(operation, request)

    async def _call(self, operation: ops.Operation[ops.RequestT, ops.ReplyT], request: ops.RequestT) -> ops.ReplyT:
        if operation.defines and (refusal := self.controller.older.refusal()):
            raise refusal
        return await super().call(operation, request)

    def reconfigure(self, config: Config) -> None:
        self.controller.config = config
        self._confinement.keyring.reconfigure(config)
        self.controller.mark_all_due()
        self._policy_of_commit = -1
        self._publish_policy()
        self.tasks.spawn(self._people.follow_config())

    async def close(self) -> None:
        self._closing.close()
        await self.tasks.close()
        self._events.listeners.remove(self._timeline.explain)
        self._timeline.close()

    def _follow(self, change: Change) -> None:
        registry = self.registry
        if change.is_in(registry.hosts, registry.forgotten_hosts, registry.secrets):
            self._invites.publish()
        if change.table is registry.models:
            self.controller.mark_due([change.key])
        elif change.table is registry.workers:
            self._membership.drains.follow_record(change.key)
        elif change.is_in(
            registry.keys, registry.people, registry.access, registry.splits, registry.teams, registry.secrets
        ):
            self._publish_policy()

    def _reconciled(self, alias: str) -> None:
        self._updates.note_change(alias)
        self._evidence.review(alias)

    def _publish_policy(self) -> None:
        """Once for a commit, which may change thousands of keys."""
        if self._policy_of_commit == self.registry.commits:
            return
        self._policy_of_commit = self.registry.commits
        self._confinement.policy = policy = policy_of(self.registry, self._people.rules())
        if self.controller.config.standing:
            policy = evolve(policy, config_keys=self._confinement.keyring.config_keys)
        self.controller.feed.set_policy(policy)
        self._spending.set_quotas(policy.allowances)

    def _serve(self) -> None:
        membership, models = self._membership, self.models
        fanout = Fanout(self.controller, models, self._archive)
        self.on(ops.REGISTER_WORKER, membership.register)
        self.on(ops.HEARTBEAT, membership.heartbeat)
        self.on(ops.REPORT_CHANGES, membership.take_changes)
        self.on(ops.LIST_WORKERS, membership.list_workers)
        self.on(ops.DRAIN_WORKER, membership.drains.drain)
        self.on(ops.UNDRAIN_WORKER, membership.drains.undrain)
        self.on(ops.CLEAR_WORKER, fanout.clear)
        self.on(ops.FORGET_WORKER, membership.forget)
        self.on(ops.INVITE, self._invites.invite)
        self.on(ops.JOIN, self._invites.join)
        self.on(ops.CERTIFY, self._invites.certify)
        self.on(ops.WATCH_HOSTS, self._invites.watch)
        self.on(ops.KEEP_FORGOTTEN, partial(self._invites.keep_forgotten, membership.forget))
        self.on(ops.SUBMIT, Submissions(self.registry, self.controller).submit)
        self.on(ops.GET_PROTOCOL, _state_protocol)
        self.on(ops.REGISTER_MODEL, models.register)
        self.on(ops.PLAN_MODEL, models.plan)
        self.on(ops.LOAD_MODEL, models.load)
        self.on(ops.LIST_MODELS, models.list_models)
        self.on(ops.GET_MODEL, models.get)
        self.on(ops.CHANGE_MODEL, models.change)
        self.on(ops.DELETE_MODEL, models.delete)
        self.on(ops.STOP_MODEL, models.stop)
        self.on(ops.RESTART_MODEL, models.restart)
        self.on(ops.MODEL_HISTORY, models.history)
        self.on(ops.ROLL_BACK, models.roll_back)
        self.on(ops.PLAN_ROLLBACK, models.plan_rollback)
        self.on(ops.UPDATE_MODEL, models.update)
        canaries = Canaries(self.registry, self.controller, models, self._evidence)
        self.on(ops.START_CANARY, canaries.start)
        self.on(ops.PLAN_CANARY, canaries.plan)
        self.on(ops.GET_CANARY, canaries.compare)
        self.on(ops.CANARY_PAIRS, canaries.pairs)
        self.on(ops.ABORT_CANARY, canaries.abort)
        self.on(ops.PROMOTE_CANARY, canaries.promote)
        self.on(ops.REPORT_CANARY, self._evidence.take)
        weights = Weights(self.registry, self.controller)
        self.on(ops.LIST_WEIGHTS, weights.list_weights)
        self.on(ops.PULL_WEIGHTS, weights.pull)
        self.on(ops.CANCEL_PULL, weights.cancel)
        self.on(ops.REMOVE_WEIGHTS, weights.remove)
        self.on(ops.PRUNE_WEIGHTS, weights.prune)
        self.on(ops.GET_REFERENCES, weights.references)
        self.on(ops.CLAIM_DOWNLOAD, weights.claim)
        self.on(ops.SLEEP_MODEL, fanout.sleep)
        self.on(ops.WAKE_MODEL, fanout.wake)
        self.on(ops.MODEL_LOGS, fanout.logs)
        keys = Keys(self.registry, self.controller, self._spending)
        self.on(ops.CREATE_KEY, keys.create)
        self.on(ops.ROTATE_KEY, keys.rotate)
        self.on(ops.DELETE_KEY, keys.delete)
        self.on(ops.OPEN_ACCESS, keys.open_access)
        self.on(ops.LIST_KEYS, keys.list_keys)
        self.on(ops.CHANGE_KEY, keys.change)
        self.on(ops.KEEP_REVOKED, keys.keep_revoked)
        self.on(ops.BACK_UP, Backups(self.registry, self._term.store_id, lambda: self.controller.config).part)
        self.on(ops.CREATE_OWN_KEY, keys.create_own)
        self.on(ops.LIST_OWN_KEYS, keys.list_own)
        self.on(ops.DELETE_OWN_KEY, keys.delete_own)
        self.on(ops.BEGIN_SIGN_IN, self._people.begin_sign_in)
        self.on(ops.FINISH_SIGN_IN, self._people.finish_sign_in)
        self.on(ops.SIGN_OUT, self._people.sign_out)
        self.on(ops.LIST_PEOPLE, self._people.list_people)
        self.on(ops.REMOVE_PERSON, self._people.remove)
        teams = Teams(self.registry, self.controller, self._spending)
        self.on(ops.PUT_TEAM, teams.put)
        self.on(ops.LIST_TEAMS, teams.list_teams)
        self.on(ops.DELETE_TEAM, teams.delete)
        self.on(ops.LEASE_SHARES, Shares(self._spending).lease)
        self.on(ops.GET_SPENDING, self._spending.since)
        splits, usage = Splits(self.registry, self.controller), StoredUsage(self.registry)
        self.on(ops.PUT_SPLIT, splits.put)
        self.on(ops.LIST_SPLITS, splits.list_splits)
        self.on(ops.DELETE_SPLIT, splits.delete)
        self.on(ops.ADD_USAGE, usage.add)
        self.on(ops.GET_USAGE, usage.whole)
        self.on(ops.USAGE_PAGE, usage.page)
        self.on(ops.WATCH_ROUTES, self._watch_routes)
        self.on(ops.DEMAND, self._demand)
        self.on(ops.LIST_EVENTS, self._list_events)
        self.on(ops.GET_OVERVIEW, Overview(self, self.controller, self.tasks).get)
        self.on(ops.GET_POOL, self._updates.get)
        self.on(ops.PLAN_CHANGE, models.plan_change)
        self.on(ops.PLAN_DRAIN, membership.drains.plan)
        self.on(ops.SEARCH_EVENTS, self._search_events)
        self.on(ops.LIST_AUDIT, self.registry.audit.search)
        self.on(ops.GET_TIMELINE, self._archive.timeline)
        history = PoolHistory(self._archive, self, lambda: self.controller.config, self.registry.splits)
        history.serve(self)
        self.tasks.spawn(history.keep_counting())

    async def _watch_routes(self, query: RouteQuery) -> RouteUpdate:
        with self.controller.older.during_poll(query):
            return await self.controller.feed.since(query)

    async def _demand(self, request: m.ByAlias) -> m.Done:
        if request.alias in self.registry.models:
            self.controller.demand(request.alias)
        return m.Done()

    async def _list_events(self, query: m.EventQuery) -> m.EventList:
        return m.EventList(self._events.after(query.after, query.limit))

    async def _search_events(self, search: EventSearch) -> m.EventList:
        return m.EventList(await self._archive.events(search))


async def _state_protocol(_: m.Nothing) -> ManagerProtocol:
    return ManagerProtocol(protocol=PROTOCOL, features=FEATURES_OF_0_1)

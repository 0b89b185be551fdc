"""Every call that a role takes, apart from inference.

Servers, clients and the OpenAPI description are all made from these tables. A role in the same process is
called through the same `Peer` interface, with no serialising.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeVar

from attrs import field, frozen

from poold.domain.access import KeyReply, KeyRequest, NewKey, UsageBatch
from poold.domain.models.facts import ModelFacts
from poold.domain.models.weights import WeightsOffer, WeightsReferences, WeightsRemoval, WeightsWish
from poold.models.host import HostReport
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.wire import batches as b
from poold.wire import fleet as f
from poold.wire import messages as m
from poold.wire import responses as r
from poold.wire import views as v
from poold.wire.access import people as p
from poold.wire.access.audit import AuditList, AuditQuery
from poold.wire.access.roles import Identity, Permission
from poold.wire.access.shares import ShareQuery, ShareUpdate
from poold.wire.access.spending import (
    KeyChange,
    KeyRotation,
    OwnUsage,
    OwnUsageQuery,
    SpendingQuery,
    SpendingUpdate,
    TeamList,
    TeamSave,
    TeamView,
)
from poold.wire.canaries.admin import AnswerPairs, CanaryRequest, CanaryView
from poold.wire.canaries.reports import CanaryReport
from poold.wire.groups import MemberOrder, MemberState
from poold.wire.history.report import PoolReport, ReportQuery, Tuning
from poold.wire.history.requests import CopyQuery, HistoryCopy, PastRequests, RequestBatch, RequestsQuery
from poold.wire.joining import messages as j
from poold.wire.protocol import ManagerProtocol
from poold.wire.routes import Revocations, RouteQuery, RouteUpdate
from poold.wire.verification import VerifyReport, VerifyRequest

RequestT = TypeVar("RequestT")
ReplyT = TypeVar("ReplyT")


@frozen(eq=False)
class Operation(Generic[RequestT, ReplyT]):
    """The request's fields come from the path, and from the query of a GET or the JSON body of the others."""

    method: str
    path: str
    request: type[RequestT]
    reply: type[ReplyT]
    summary: str
    status: int = field(default=200, kw_only=True)
    body: str | None = field(default=None, kw_only=True)
    """The one field that the whole body goes into."""
    internal: bool = field(default=False, kw_only=True)
    """Only daemons call this operation, so its request is read tolerantly."""
    routine: bool = field(default=False, kw_only=True)
    """A heartbeat or probe, which the audit log leaves out."""
    timeout_s: float | None = field(default=20, kw_only=True)
    """None where the call waits for requests to finish or for an engine to start."""
    pages: "Operation[Any, Any] | None" = field(default=None, kw_only=True)
    """For a list of any length: the operation that gives it in parts, with `cursor` and `next`."""


Needs = dict[Operation[Any, Any], Permission]


class Peer(Protocol):
    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT: ...


class Service:
    """A role's handlers: its `Peer` form for callers in the same process."""

    def __init__(self) -> None:
        self._handlers: dict[Operation[Any, Any], Callable[[Any], Awaitable[Any]]] = {}

    def on(self, operation: Operation[RequestT, ReplyT], handler: Callable[[RequestT], Awaitable[ReplyT]]) -> None:
        self._handlers[operation] = handler

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        reply: ReplyT = await self._handlers[operation](request)
        return reply


# The manager's admin operations. Routers serve them too, under /admin.
REGISTER_MODEL = Operation("POST", "/models/register", ModelSpec, m.ModelView, "Add a model", status=202)
PLAN_MODEL = Operation("POST", "/models/plan", ModelSpec, m.PlanView, "Say where a model would go, and why")
LOAD_MODEL = Operation("POST", "/models/load", m.LoadRequest, m.ModelView, "Bring a model up", status=202)
LIST_MODELS = Operation("GET", "/models", m.Nothing, m.ModelList, "List the models")
GET_MODEL = Operation("GET", "/models/{alias}", m.ByAlias, m.ModelView, "Show a model")
CHANGE_MODEL = Operation("PATCH", "/models/{alias}", m.ModelChange, m.ModelView, "Change fields", body="changes")
DELETE_MODEL = Operation("DELETE", "/models/{alias}", m.ByAlias, m.DoneWithWarnings, "Drain, stop and forget a model")
STOP_MODEL = Operation("POST", "/models/{alias}/stop", m.ByAlias, m.Done, "Keep it stopped until it is loaded")
RESTART_MODEL = Operation("POST", "/models/{alias}/restart", m.ByAlias, m.Done, "Replace its engines in turn")
SLEEP_MODEL = Operation(
    "POST",
    "/models/{alias}/sleep",
    m.SleepRequest,
    m.SleepReply,
    "Put every instance to sleep",
    timeout_s=None,
)
WAKE_MODEL = Operation("POST", "/models/{alias}/wake", m.ByAlias, m.Done, "Wake every instance", timeout_s=None)
MODEL_HISTORY = Operation("GET", "/models/{alias}/history", m.ByAlias, f.ModelHistory, "List its last specs")
ROLL_BACK = Operation("POST", "/models/{alias}/rollback", f.RollbackRequest, m.ModelView, "Go back to an earlier spec")
UPDATE_MODEL = Operation("POST", "/models/{alias}/update", m.ByAlias, m.ModelView, "Take its branch's newest commit")
START_CANARY = Operation("POST", "/models/{alias}/canary", CanaryRequest, CanaryView, "Try a change on some requests")
GET_CANARY = Operation("GET", "/models/{alias}/canary", m.ByAlias, CanaryView, "Compare it with its canary")
CANARY_PAIRS = Operation("GET", "/models/{alias}/canary/pairs", m.ByAlias, AnswerPairs, "Read a mirror's answers")
ABORT_CANARY = Operation("DELETE", "/models/{alias}/canary", m.ByAlias, m.Done, "End its canary")
PROMOTE_CANARY = Operation("POST", "/models/{alias}/promote", m.ByAlias, m.ModelView, "Make its canary the model")
LIST_WEIGHTS = Operation("GET", "/weights", f.WeightsQuery, f.WeightsList, "List the hosts' weights", timeout_s=60)
PULL_WEIGHTS = Operation("POST", "/weights/pull", f.WeightsRequest, f.WeightsReply, "Download ahead", status=202)
REMOVE_WEIGHTS = Operation("POST", "/weights/remove", f.WeightsRequest, f.WeightsReply, "Remove weights", timeout_s=330)
PRUNE_WEIGHTS = Operation(
    "POST", "/weights/prune", f.WeightsQuery, f.WeightsReply, "Remove the weights that no model needs", timeout_s=330
)
MODEL_LOGS = Operation("GET", "/logs/{alias}", m.LogQuery, m.LogPage, "Read the logs of a model's engines")
LIST_WORKERS = Operation("GET", "/workers", m.Nothing, m.WorkerList, "List the workers")
DRAIN_WORKER = Operation("POST", "/workers/{worker_id}/drain", f.DrainRequest, m.DrainReply, "Move its models away")
UNDRAIN_WORKER = Operation("POST", "/workers/{worker_id}/undrain", f.UndrainRequest, m.Done, "Let it take work again")
CLEAR_WORKER = Operation(
    "POST", "/workers/{worker_id}/clear", f.ClearRequest, m.Done, "Take GPUs back into service after hardware errors"
)
FORGET_WORKER = Operation("DELETE", "/workers/{worker_id}", m.ByWorker, m.Done, "Forget a host that is gone")
# The first waits for a restart.
INVITE = Operation("POST", "/invites", j.InviteRequest, j.Invite, "Make a token for one new host", timeout_s=None)
LIST_SPLITS = Operation("GET", "/splits", m.Nothing, m.SplitList, "List the splits")
PUT_SPLIT = Operation("PUT", "/splits/{name}", m.SplitView, m.SplitView, "Give weighted models one name")
DELETE_SPLIT = Operation("DELETE", "/splits/{name}", m.ByName, m.Done, "Remove a split")
CREATE_KEY = Operation("POST", "/keys", KeyRequest, NewKey, "Make an API key, which is shown once")
LIST_KEYS = Operation("GET", "/keys", m.Nothing, m.KeyList, "List the API keys")
CHANGE_KEY = Operation("PATCH", "/keys/{name}", KeyChange, KeyReply, "Change a key, but not its secret", body="changes")
ROTATE_KEY = Operation("POST", "/keys/{name}/rotate", KeyRotation, NewKey, "Give a key a new secret")
LIST_TEAMS = Operation("GET", "/teams", m.Nothing, TeamList, "List the teams")
PUT_TEAM = Operation("PUT", "/teams/{name}", TeamSave, TeamView, "Make a team, or set its budget")
DELETE_TEAM = Operation("DELETE", "/teams/{name}", m.ByName, m.Done, "Remove a team that has no keys")
DELETE_KEY = Operation("DELETE", "/keys/{name}", m.ByName, m.Done, "Revoke an API key")
LIST_PEOPLE = Operation("GET", "/people", m.Nothing, p.PersonList, "List those who have signed in")
REMOVE_PERSON = Operation("DELETE", "/people/{name}", m.ByName, m.Done, "End a person's sessions, keys and batches")
OPEN_ACCESS = Operation("POST", "/access/open", m.Nothing, m.Done, "Serve clients without a key again")
USAGE_PAGE = Operation(
    "GET", "/usage/page", m.UsagePageQuery, m.UsagePage, "A part of the usage rows", internal=True, routine=True
)
GET_USAGE = Operation(
    "GET",
    "/usage",
    m.UsageQuery,
    m.UsageList,
    "Requests, tokens and cost by day, key and model",
    pages=USAGE_PAGE,
    timeout_s=300,
)
LIST_EVENTS = Operation("GET", "/events", m.EventQuery, m.EventList, "What the pool did lately, and why")
GET_OVERVIEW = Operation(
    "GET", "/overview", m.EventQuery, m.PoolView, "Workers, models and events, with fresh figures", routine=True
)
GET_POOL = Operation("GET", "/pool", v.PoolQuery, v.PoolUpdate, "The pool in brief, or its changes", routine=True)
SEARCH_EVENTS = Operation("GET", "/events/search", v.EventSearch, m.EventList, "Search stored events", routine=True)
GET_TIMELINE = Operation("GET", "/timeline", v.TimelineQuery, v.TimelineView, "What each instance did", routine=True)
LIST_REQUESTS = Operation("GET", "/requests", RequestsQuery, PastRequests, "Search past requests", routine=True)
GET_REPORT = Operation("GET", "/report", ReportQuery, PoolReport, "What the GPUs did", routine=True, timeout_s=60)
GET_TUNING = Operation("GET", "/tuning", m.Nothing, Tuning, "The timers and limits, for a simulation", routine=True)
LIST_AUDIT = Operation("GET", "/audit", AuditQuery, AuditList, "Who has changed what", routine=True, timeout_s=60)
BACK_UP = Operation("POST", "/backup", f.BackupQuery, f.BackupPart, "Read a part of a backup", timeout_s=60)
PLAN_CHANGE = Operation("POST", "/models/{alias}/plan", m.ModelChange, v.ChangePlan, "Try a change", body="changes")
PLAN_DRAIN = Operation("POST", "/workers/{worker_id}/plan", f.UndrainRequest, m.DrainReply, "Say what a drain would do")

# Each with the permission that it needs. Of two paths that both match, the first is taken.
ADMIN: Needs = {
    REGISTER_MODEL: Permission.ADMINISTER,
    PLAN_MODEL: Permission.ADMINISTER,
    LOAD_MODEL: Permission.OPERATE,
    LIST_MODELS: Permission.READ,
    MODEL_HISTORY: Permission.READ,
    START_CANARY: Permission.ADMINISTER,
    GET_CANARY: Permission.READ,
    CANARY_PAIRS: Permission.ADMINISTER,
    ABORT_CANARY: Permission.ADMINISTER,
    PROMOTE_CANARY: Permission.ADMINISTER,
    GET_MODEL: Permission.READ,
    CHANGE_MODEL: Permission.ADMINISTER,
    DELETE_MODEL: Permission.ADMINISTER,
    STOP_MODEL: Permission.OPERATE,
    RESTART_MODEL: Permission.OPERATE,
    SLEEP_MODEL: Permission.OPERATE,
    WAKE_MODEL: Permission.OPERATE,
    MODEL_LOGS: Permission.READ,
    ROLL_BACK: Permission.ADMINISTER,
    UPDATE_MODEL: Permission.ADMINISTER,
    LIST_WEIGHTS: Permission.READ,
    PULL_WEIGHTS: Permission.ADMINISTER,
    REMOVE_WEIGHTS: Permission.ADMINISTER,
    PRUNE_WEIGHTS: Permission.ADMINISTER,
    LIST_WORKERS: Permission.READ,
    DRAIN_WORKER: Permission.OPERATE,
    UNDRAIN_WORKER: Permission.OPERATE,
    CLEAR_WORKER: Permission.OPERATE,
    FORGET_WORKER: Permission.ADMINISTER,
    INVITE: Permission.ADMINISTER,
    LIST_SPLITS: Permission.READ,
    PUT_SPLIT: Permission.ADMINISTER,
    DELETE_SPLIT: Permission.ADMINISTER,
    CREATE_KEY: Permission.MANAGE_KEYS,
    LIST_KEYS: Permission.READ_KEYS,
    ROTATE_KEY: Permission.ADMINISTER,
    CHANGE_KEY: Permission.MANAGE_KEYS,
    DELETE_KEY: Permission.MANAGE_KEYS,
    LIST_TEAMS: Permission.READ_KEYS,
    PUT_TEAM: Permission.ADMINISTER,
    DELETE_TEAM: Permission.ADMINISTER,
    OPEN_ACCESS: Permission.ADMINISTER,
    LIST_PEOPLE: Permission.READ_KEYS,
    REMOVE_PERSON: Permission.ADMINISTER,
    GET_USAGE: Permission.READ_KEYS,
    LIST_EVENTS: Permission.READ,
    GET_OVERVIEW: Permission.READ,
    GET_POOL: Permission.READ,
    SEARCH_EVENTS: Permission.READ,
    GET_TIMELINE: Permission.READ,
    LIST_REQUESTS: Permission.READ,
    GET_REPORT: Permission.READ,
    GET_TUNING: Permission.READ,
    PLAN_CHANGE: Permission.ADMINISTER,
    PLAN_DRAIN: Permission.OPERATE,
    LIST_AUDIT: Permission.READ,
    BACK_UP: Permission.ADMINISTER,
}

# A person's own keys. Routers serve these under /v1.
CREATE_OWN_KEY = Operation("POST", "/me/keys", p.OwnKeyRequest, NewKey, "Make a key of one's own, which is shown once")
LIST_OWN_KEYS = Operation("GET", "/me/keys", m.Nothing, m.KeyList, "List one's own keys", routine=True)
DELETE_OWN_KEY = Operation("DELETE", "/me/keys/{name}", m.ByName, m.Done, "Revoke a key of one's own")

OWN_KEYS: Needs = dict.fromkeys((CREATE_OWN_KEY, LIST_OWN_KEYS, DELETE_OWN_KEY), Permission.OWN_KEYS)

# These are refused while an older daemon is live. A revocation is not among them, since it cannot wait.
CHANGES_OF_DEFINITIONS: tuple[Operation[Any, Any], ...] = (
    REGISTER_MODEL,
    CHANGE_MODEL,
    ROLL_BACK,
    UPDATE_MODEL,
    START_CANARY,
    PROMOTE_CANARY,
    DELETE_MODEL,
    PUT_SPLIT,
    DELETE_SPLIT,
    PUT_TEAM,
    DELETE_TEAM,
    CREATE_KEY,
    CREATE_OWN_KEY,
    CHANGE_KEY,
    ROTATE_KEY,
    OPEN_ACCESS,
    INVITE,
)

# A router's own, under /admin.
GET_TRAFFIC = Operation("POST", "/traffic", v.TrafficQuery, v.History, "Some models' last minutes", routine=True)
GET_FORM = Operation("GET", "/form", m.Nothing, v.ModelForm, "The fields of a model, for a form", routine=True)
READ_MARKDOWN = Operation("POST", "/markdown", v.MarkdownText, v.MarkdownTree, "Parse Markdown", routine=True)

ROUTER: Needs = {
    GET_TRAFFIC: Permission.READ,
    GET_FORM: Permission.READ,
    READ_MARKDOWN: Permission.USE_PAGES,
}

# A router's own, under /v1 and for any key.
OWN_USAGE = Operation(
    "GET", "/usage", OwnUsageQuery, OwnUsage, "The calling key's usage, and what is left of its budgets"
)
OWN_SETTINGS = Operation("GET", "/me/settings", p.ClientQuery, p.ClientSettings, "The settings to paste into a client")
GET_ME = Operation("GET", "/me", m.Nothing, Identity, "The caller's name, role and team", routine=True)

# The operations of every daemon, on its control socket. A router serves them too, under /admin.
RELOAD = Operation("POST", "/reload", m.Nothing, m.ReloadReply, "Read this host's config file again", timeout_s=60)

DAEMON: Needs = {RELOAD: Permission.ADMINISTER}

PERMISSIONS: Needs = ADMIN | OWN_KEYS | ROUTER | DAEMON | {USAGE_PAGE: ADMIN[GET_USAGE], GET_ME: Permission.USE}
"""A router serves no operation that is not here."""

# Only on the control socket.
RESTART_DAEMON = Operation("POST", "/restart", m.Nothing, m.Done, "Hand over to a new poold", timeout_s=None)
HELD_LEASES = Operation(
    "GET", "/leases", m.Nothing, m.HeldLeases, "Count the requests of a draining daemon", routine=True, timeout_s=2
)
VERIFY = Operation("POST", "/verify", VerifyRequest, VerifyReport, "Try a model's sleep and wake", timeout_s=None)
STOP_DRAINING = Operation("POST", "/stop-draining", m.Nothing, m.Done, "End those requests", timeout_s=2)

# The manager's operations for other daemons.
REGISTER_WORKER = Operation("POST", "/workers/register", HostReport, m.HeartbeatReply, "Join the pool", internal=True)
HEARTBEAT = Operation(
    "POST",
    "/workers/{worker_id}/heartbeat",
    HostReport,
    m.HeartbeatReply,
    "Report a host's state",
    internal=True,
    routine=True,
    timeout_s=5,
)
SUBMIT = Operation(
    "PUT", "/submissions/{node_id}", m.Submission, m.SubmissionReply, "Submit a file's models", internal=True
)
GET_PROTOCOL = Operation(
    "GET", "/features", m.Nothing, ManagerProtocol, "State its protocol number", internal=True, routine=True
)
WATCH_ROUTES = Operation(
    "GET",
    "/routes",
    RouteQuery,
    RouteUpdate,
    "Wait for route changes",
    internal=True,
    routine=True,
    timeout_s=10,
)
JOIN = Operation("POST", "/hosts/join", j.JoinRequest, j.HostCertificate, "Use an invitation")
CERTIFY = Operation("POST", "/hosts/certify", j.CertificateRequest, j.HostCertificate, "Certify a key", internal=True)
WATCH_HOSTS = Operation("GET", "/hosts", j.RosterQuery, j.Roster, "Wait for joined hosts", internal=True, routine=True)
KEEP_FORGOTTEN = Operation("POST", "/hosts/forgotten", j.Forgotten, m.Done, "Forget hosts again", internal=True)
BEGIN_SIGN_IN = Operation("POST", "/sign-in/begin", p.Attempt, p.SignInUrl, "Get the provider's address", internal=True)
FINISH_SIGN_IN = Operation(
    "POST", "/sign-in/finish", p.ProviderAnswer, p.SessionSecret, "Check its answer", internal=True, timeout_s=45
)
KEEP_REVOKED = Operation("POST", "/revocations", Revocations, m.Done, "Repeat what a restore has undone", internal=True)
SIGN_OUT = Operation("POST", "/sign-out", p.SessionSecret, m.Done, "End a session", internal=True)
DEMAND = Operation(
    "POST", "/demand/{alias}", m.ByAlias, m.Done, "Say that a request waits", internal=True, routine=True
)
ADD_USAGE = Operation("POST", "/usage", UsageBatch, m.Done, "Add a router's counts", internal=True, routine=True)
ADD_REQUESTS = Operation("POST", "/requests", RequestBatch, m.Done, "Keep timings", internal=True, routine=True)
COPY_HISTORY = Operation("POST", "/past", CopyQuery, HistoryCopy, "Copy new timings", internal=True, routine=True)
REPORT_CANARY = Operation("POST", "/canary", CanaryReport, m.Done, "Add its figures", internal=True, routine=True)
LEASE_SHARES = Operation(
    "POST", "/shares", ShareQuery, ShareUpdate, "Renew a router's shares of the limits", internal=True, routine=True
)
# Routers of poold 0.1 ask for this in place of shares.
GET_SPENDING = Operation(
    "GET", "/spending", SpendingQuery, SpendingUpdate, "What keys and teams have spent", internal=True, routine=True
)

GET_REFERENCES = Operation(
    "GET", "/weights/references", m.Nothing, WeightsReferences, "What models refer to", internal=True, routine=True
)
CLAIM_DOWNLOAD = Operation(
    "POST", "/weights/claim", f.DownloadClaim, f.DownloadTurn, "Take turns", internal=True, routine=True, timeout_s=3
)


def _about_batches(
    name: str, request: type[RequestT], reply: type[ReplyT], summary: str
) -> Operation[RequestT, ReplyT]:
    """The router has checked the client's key, and audits the call."""
    return Operation("POST", f"/batch/{name}", request, reply, summary, internal=True, routine=True, timeout_s=60)


WRITE_UPLOAD = _about_batches("write-upload", b.UploadChunk, m.Done, "Write a part of an upload")
END_UPLOAD = _about_batches("end-upload", b.UploadEnd, b.FileObject, "Make a file of an upload")
DROP_UPLOAD = _about_batches("drop-upload", b.UploadChunk, m.Done, "Remove an upload that has failed")
GET_FILE = _about_batches("get-file", b.OwnedId, b.FileObject, "Show a file")
READ_FILE = _about_batches("read-file", b.ChunkQuery, b.FileChunk, "Read a part of a file")
LIST_FILES = _about_batches("list-files", b.OwnedPage, b.ObjectPage, "List a key's files")
DELETE_FILE = _about_batches("delete-file", b.OwnedId, b.DeletedFile, "Delete a file")
CREATE_BATCH = _about_batches("create", b.BatchOrder, b.BatchObject, "Make a batch")
GET_BATCH = _about_batches("get", b.OwnedId, b.BatchObject, "Show a batch")
LIST_BATCHES = _about_batches("list", b.OwnedPage, b.ObjectPage, "List a key's batches")
CANCEL_BATCH = _about_batches("cancel", b.OwnedId, b.BatchObject, "Cancel a batch")

BATCH: tuple[Operation[Any, Any], ...] = (
    WRITE_UPLOAD,
    END_UPLOAD,
    DROP_UPLOAD,
    GET_FILE,
    READ_FILE,
    LIST_FILES,
    DELETE_FILE,
    CREATE_BATCH,
    GET_BATCH,
    LIST_BATCHES,
    CANCEL_BATCH,
)

# The same as a router's clients see them, under /v1. These only describe the routes of `batch/routes.py`.
BATCH_FOR_CLIENTS: tuple[Operation[Any, Any], ...] = (
    Operation("POST", "/files", m.Nothing, b.FileObject, "Upload a file of requests"),
    Operation("GET", "/files", b.PageQuery, b.ObjectPage, "List the key's files"),
    Operation("GET", "/files/{id}", b.ById, b.FileObject, "Show a file"),
    Operation("DELETE", "/files/{id}", b.ById, b.DeletedFile, "Delete a file"),
    Operation("GET", "/files/{id}/content", b.ById, m.Nothing, "Download a file"),
    Operation("POST", "/batches", b.NewBatch, b.BatchObject, "Make a batch"),
    Operation("GET", "/batches", b.PageQuery, b.ObjectPage, "List the key's batches"),
    Operation("GET", "/batches/{id}", b.ById, b.BatchObject, "Show a batch"),
    Operation("POST", "/batches/{id}/cancel", b.ById, b.BatchObject, "Cancel a batch"),
)

MANAGER: tuple[Operation[Any, Any], ...] = (
    REGISTER_WORKER,
    HEARTBEAT,
    SUBMIT,
    GET_PROTOCOL,
    WATCH_ROUTES,
    JOIN,
    CERTIFY,
    WATCH_HOSTS,
    KEEP_FORGOTTEN,
    DEMAND,
    GET_REFERENCES,
    CLAIM_DOWNLOAD,
    ADD_USAGE,
    ADD_REQUESTS,
    COPY_HISTORY,
    REPORT_CANARY,
    LEASE_SHARES,
    GET_SPENDING,
    USAGE_PAGE,
    BEGIN_SIGN_IN,
    FINISH_SIGN_IN,
    SIGN_OUT,
    KEEP_REVOKED,
    *OWN_KEYS,
    *BATCH,
    *ADMIN,
)

# The worker's operations. Here `alias` is an instance's name or id.
WORKER_HEALTH = Operation("GET", "/health", m.Nothing, m.WorkerHealth, "Liveness", routine=True)
WORKER_INFO = Operation("GET", "/info", m.Nothing, HostReport, "The host and its instances", routine=True, timeout_s=3)
START_INSTANCE = Operation("POST", "/instances/start", ModelSpec, m.StartReply, "Start a model here", status=202)
INSTANCE_STATUS = Operation("GET", "/instances/{alias}/status", m.ByAlias, InstanceReport, "Show an instance")
STOP_INSTANCE = Operation("POST", "/instances/{alias}/stop", m.ByAlias, m.Done, "Drain and stop", timeout_s=None)
SLEEP_INSTANCE = Operation(
    "POST", "/instances/{alias}/sleep", m.SleepRequest, m.SleepReply, "Drain and sleep", timeout_s=None
)
WAKE_INSTANCE = Operation("POST", "/instances/{alias}/wake", m.ByAlias, m.Done, "Wake", timeout_s=None)
INSTANCE_LOGS = Operation("GET", "/instances/{alias}/logs", m.LogQuery, m.LogPage, "Read its log", timeout_s=5)
OLD_LOGS = Operation("POST", "/old-logs", v.OldLogQuery, m.LogPage, "Read a past log", internal=True, timeout_s=5)
INSPECT_MODEL = Operation(
    "POST",
    "/inspect",
    ModelSpec,
    ModelFacts,
    "Read a model's size from its files",
    internal=True,
    timeout_s=40,
)
GIVE_ORDERS = Operation("POST", "/orders", m.Orders, HostReport, "Take a manager's orders", internal=True)
PARDON_CRASH = Operation(
    "POST", "/instances/{alias}/pardon", m.CrashPardon, m.Done, "Blame a crash on a request", internal=True
)
ESTIMATE_TOKENS = Operation(
    "GET",
    "/instances/{alias}/tokens",
    m.TokenQuery,
    m.TokenEstimate,
    "Estimate the tokens of a request that was cut short",
    internal=True,
    routine=True,
    timeout_s=3,
)
LEAD_MEMBER = Operation(
    "POST",
    "/instances/{alias}/follow",
    MemberOrder,
    MemberState,
    "Keep in step with rank 0",
    internal=True,
    routine=True,
    timeout_s=3,
)
CLEAR_GPUS = Operation("POST", "/gpus/clear", f.ClearRequest, m.Done, "Overlook hardware errors", internal=True)
HELD_WEIGHTS = Operation("GET", "/weights", m.Nothing, f.WeightsList, "List this host's weights", timeout_s=40)
FETCH_WEIGHTS = Operation("POST", "/weights/pull", ModelSpec, f.WeightsList, "Begin a download", internal=True)
OFFER_WEIGHTS = Operation(
    "POST", "/weights/offer", WeightsWish, WeightsOffer, "List files to copy", internal=True, routine=True, timeout_s=10
)
NEWEST_COMMIT = Operation(
    "POST", "/weights/commit", ModelSpec, f.NewestCommit, "Ask the Hub for a commit", internal=True, timeout_s=15
)
DROP_WEIGHTS = Operation(
    "POST", "/weights/remove", WeightsRemoval, f.WeightsList, "Remove weights", internal=True, timeout_s=310
)


def _on_responses(path: str, request: type[RequestT], reply: type[ReplyT], summary: str) -> Operation[RequestT, ReplyT]:
    return Operation("POST", f"/responses/{path}", request, reply, summary, internal=True, routine=True, timeout_s=12)


ADD_RESPONSE = _on_responses("add", r.NewResponse, m.Done, "Store a response")
EXTEND_RESPONSE = _on_responses("extend", r.ResponseState, m.Done, "Report on a background response")
READ_RESPONSE = _on_responses("read", r.OwnedResponse, r.ResponseJson, "Read a response")
READ_RESPONSE_EVENTS = _on_responses("events", r.ResponseEventQuery, r.ResponseEvents, "Wait for its events")
READ_CONVERSATION = _on_responses("conversation", r.OwnedResponse, r.Conversation, "Read all items of its chain")
READ_INPUT_ITEMS = _on_responses("input-items", r.InputItemQuery, r.StoredItems, "Read a page of its input")
READ_ITEMS = _on_responses("items", r.ItemReferences, r.StoredItems, "Find items by their ids")
STOP_RESPONSE = _on_responses("cancel", r.OwnedResponse, r.ResponseJson, "Cancel a background response")
DROP_RESPONSE = _on_responses("delete", r.OwnedResponse, m.Done, "Delete a response")

WORKER: tuple[Operation[Any, Any], ...] = (
    WORKER_HEALTH,
    WORKER_INFO,
    START_INSTANCE,
    INSTANCE_STATUS,
    STOP_INSTANCE,
    SLEEP_INSTANCE,
    WAKE_INSTANCE,
    INSTANCE_LOGS,
    OLD_LOGS,
    INSPECT_MODEL,
    GIVE_ORDERS,
    PARDON_CRASH,
    ESTIMATE_TOKENS,
    LEAD_MEMBER,
    CLEAR_GPUS,
    HELD_WEIGHTS,
    FETCH_WEIGHTS,
    OFFER_WEIGHTS,
    NEWEST_COMMIT,
    DROP_WEIGHTS,
    ADD_RESPONSE,
    EXTEND_RESPONSE,
    READ_RESPONSE,
    READ_RESPONSE_EVENTS,
    READ_CONVERSATION,
    READ_INPUT_ITEMS,
    READ_ITEMS,
    STOP_RESPONSE,
    DROP_RESPONSE,
)

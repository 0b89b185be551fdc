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
from poold.wire.access.usage import UsageList, UsagePage, UsagePageQuery, UsageQuery
from poold.wire.canaries.admin import AnswerPairs, CanaryRequest, CanaryView
from poold.wire.canaries.reports import CanaryReport
from poold.wire.daemons import (
    CrashPardon,
    HeartbeatReply,
    HeldLeases,
    Orders,
    Submission,
    SubmissionReply,
    TokenEstimate,
    TokenQuery,
)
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
    needs: Permission = field(default=Permission.CLUSTER, kw_only=True)
    defines: bool = field(default=False, kw_only=True)
    """It changes a definition, and is refused while an older daemon is live. A revocation cannot wait, so it is not."""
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

    @property
    def is_for_daemons(self) -> bool:
        return self.needs is Permission.CLUSTER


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


class _Kind:
    """Makes operations that share some traits, and lists them in the tables from which they are served."""

    def __init__(self, *tables: list[Operation[Any, Any]], **traits: Any) -> None:
        self._tables = tables
        self._traits = traits

    def __call__(
        self, method: str, path: str, request: type[RequestT], reply: type[ReplyT], summary: str, **traits: Any
    ) -> Operation[RequestT, ReplyT]:
        operation = Operation(method, path, request, reply, summary, **self._traits | traits)
        for table in self._tables:
            table.append(operation)
        return operation


# Of two paths in a table that both match, the first is taken.
MANAGER: list[Operation[Any, Any]] = []
WORKER: list[Operation[Any, Any]] = []
ROUTER: list[Operation[Any, Any]] = []
DAEMON: list[Operation[Any, Any]] = []
ADMIN: list[Operation[Any, Any]] = []
"""Those of the manager that routers serve too, under /admin."""
OWN_KEYS: list[Operation[Any, Any]] = []
"""Those of the manager that routers serve too, under /v1."""
BATCH: list[Operation[Any, Any]] = []

_read = _Kind(MANAGER, ADMIN, needs=Permission.READ)
_read_keys = _Kind(MANAGER, ADMIN, needs=Permission.READ_KEYS)
_manage_keys = _Kind(MANAGER, ADMIN, needs=Permission.MANAGE_KEYS)
_operate = _Kind(MANAGER, ADMIN, needs=Permission.OPERATE)
_administer = _Kind(MANAGER, ADMIN, needs=Permission.ADMINISTER)
_define = _Kind(MANAGER, ADMIN, needs=Permission.ADMINISTER, defines=True)
_own_keys = _Kind(MANAGER, OWN_KEYS, needs=Permission.OWN_KEYS)
_manager = _Kind(MANAGER)
_internal = _Kind(MANAGER, internal=True)
_routine = _Kind(MANAGER, internal=True, routine=True)
_batch = _Kind(MANAGER, BATCH, internal=True, routine=True, timeout_s=60)
_dashboard = _Kind(ROUTER, needs=Permission.READ, routine=True)
_for_clients = _Kind(needs=Permission.USE)
_daemon = _Kind(DAEMON, needs=Permission.ADMINISTER)
_worker = _Kind(WORKER)
_worker_internal = _Kind(WORKER, internal=True)
_worker_routine = _Kind(WORKER, internal=True, routine=True)
_responses = _Kind(WORKER, internal=True, routine=True, timeout_s=12)

# The manager's admin operations.
REGISTER_MODEL = _define("POST", "/models/register", ModelSpec, m.ModelView, "Add a model", status=202)
PLAN_MODEL = _administer("POST", "/models/plan", ModelSpec, m.PlanView, "Say where a model would go, and why")
LOAD_MODEL = _operate("POST", "/models/load", m.LoadRequest, m.ModelView, "Bring a model up", status=202)
LIST_MODELS = _read("GET", "/models", m.Nothing, m.ModelList, "List the models")
STOP_MODEL = _operate("POST", "/models/{alias}/stop", m.ByAlias, m.Done, "Keep it stopped until it is loaded")
RESTART_MODEL = _operate("POST", "/models/{alias}/restart", m.ByAlias, m.Done, "Replace its engines in turn")
SLEEP_MODEL = _operate(
    "POST", "/models/{alias}/sleep", m.SleepRequest, m.SleepReply, "Put every instance to sleep", timeout_s=None
)
WAKE_MODEL = _operate("POST", "/models/{alias}/wake", m.ByAlias, m.Done, "Wake every instance", timeout_s=None)
MODEL_HISTORY = _read("GET", "/models/{alias}/history", m.ByAlias, f.ModelHistory, "List its last specs")
ROLL_BACK = _define("POST", "/models/{alias}/rollback", f.RollbackRequest, m.ModelView, "Go back to an earlier spec")
UPDATE_MODEL = _define("POST", "/models/{alias}/update", m.ByAlias, m.ModelView, "Take its branch's newest commit")

START_CANARY = _define("POST", "/models/{alias}/canary", CanaryRequest, CanaryView, "Try a change on some requests")
GET_CANARY = _read("GET", "/models/{alias}/canary", m.ByAlias, CanaryView, "Compare it with its canary")
CANARY_PAIRS = _administer("GET", "/models/{alias}/canary/pairs", m.ByAlias, AnswerPairs, "Read a mirror's answers")
ABORT_CANARY = _administer("DELETE", "/models/{alias}/canary", m.ByAlias, m.Done, "End its canary")
PROMOTE_CANARY = _define("POST", "/models/{alias}/promote", m.ByAlias, m.ModelView, "Make its canary the model")
PLAN_CHANGE = _administer("POST", "/models/{alias}/plan", m.ModelChange, v.ChangePlan, "Try a change", body="changes")
PLAN_CANARY = _administer("POST", "/models/{alias}/canary-plan", CanaryRequest, v.ChangePlan, "Plan a canary")
PLAN_ROLLBACK = _administer("POST", "/models/{alias}/rollback-plan", f.RollbackRequest, v.ChangePlan, "Plan a rollback")

# An alias may hold slashes, so these come after the paths that add to theirs.
GET_MODEL = _read("GET", "/models/{alias}", m.ByAlias, m.ModelView, "Show a model")
CHANGE_MODEL = _define("PATCH", "/models/{alias}", m.ModelChange, m.ModelView, "Change fields", body="changes")
DELETE_MODEL = _define("DELETE", "/models/{alias}", m.ByAlias, m.DoneWithWarnings, "Drain, stop and forget a model")

LIST_WEIGHTS = _read("GET", "/weights", f.WeightsQuery, f.WeightsList, "List the hosts' weights", timeout_s=60)
PULL_WEIGHTS = _administer("POST", "/weights/pull", f.WeightsRequest, f.WeightsReply, "Download ahead", status=202)
CANCEL_PULL = _administer(
    "POST", "/weights/cancel", f.PullCancel, f.WeightsReply, "End a download, or dismiss its error"
)
REMOVE_WEIGHTS = _administer(
    "POST", "/weights/remove", f.WeightsRequest, f.WeightsReply, "Remove weights", timeout_s=330
)
PRUNE_WEIGHTS = _administer(
    "POST", "/weights/prune", f.WeightsQuery, f.WeightsReply, "Remove the weights that no model needs", timeout_s=330
)
MODEL_LOGS = _read("GET", "/logs/{alias}", m.LogQuery, m.LogPage, "Read the logs of a model's engines")

LIST_WORKERS = _read("GET", "/workers", m.Nothing, m.WorkerList, "List the workers")
DRAIN_WORKER = _operate("POST", "/workers/{worker_id}/drain", f.DrainRequest, m.DrainReply, "Move its models away")
UNDRAIN_WORKER = _operate("POST", "/workers/{worker_id}/undrain", f.UndrainRequest, m.Done, "Let it take work again")
PLAN_DRAIN = _operate("POST", "/workers/{worker_id}/plan", f.UndrainRequest, m.DrainReply, "Say what a drain would do")
CLEAR_WORKER = _operate(
    "POST", "/workers/{worker_id}/clear", f.ClearRequest, m.Done, "Take GPUs back into service after hardware errors"
)
FORGET_WORKER = _administer("DELETE", "/workers/{worker_id}", m.ByWorker, m.Done, "Forget a host that is gone")
# The first waits for a restart.
INVITE = _define("POST", "/invites", j.InviteRequest, j.Invite, "Make a token for one new host", timeout_s=None)

LIST_SPLITS = _read("GET", "/splits", m.Nothing, m.SplitList, "List the splits")
PUT_SPLIT = _define("PUT", "/splits/{name}", m.SplitView, m.SplitView, "Give weighted models one name")
DELETE_SPLIT = _define("DELETE", "/splits/{name}", m.ByName, m.Done, "Remove a split")

CREATE_KEY = _manage_keys("POST", "/keys", KeyRequest, NewKey, "Make an API key, which is shown once", defines=True)
LIST_KEYS = _read_keys("GET", "/keys", m.Nothing, m.KeyList, "List the API keys")
CHANGE_KEY = _manage_keys(
    "PATCH", "/keys/{name}", KeyChange, KeyReply, "Change a key, but not its secret", body="changes", defines=True
)
ROTATE_KEY = _define("POST", "/keys/{name}/rotate", KeyRotation, NewKey, "Give a key a new secret")
LIST_TEAMS = _read_keys("GET", "/teams", m.Nothing, TeamList, "List the teams")
PUT_TEAM = _define("PUT", "/teams/{name}", TeamSave, TeamView, "Make a team, or set its budget")
DELETE_TEAM = _define("DELETE", "/teams/{name}", m.ByName, m.Done, "Remove a team that has no keys")
DELETE_KEY = _manage_keys("DELETE", "/keys/{name}", m.ByName, m.Done, "Revoke an API key")
LIST_PEOPLE = _read_keys("GET", "/people", m.Nothing, p.PersonList, "List those who have signed in")
REMOVE_PERSON = _administer("DELETE", "/people/{name}", m.ByName, m.Done, "End a person's sessions, keys and batches")
OPEN_ACCESS = _define("POST", "/access/open", m.Nothing, m.Done, "Serve clients without a key again")

USAGE_PAGE = _routine(
    "GET", "/usage/page", UsagePageQuery, UsagePage, "A part of the usage rows", needs=Permission.READ_KEYS
)
GET_USAGE = _read_keys(
    "GET",
    "/usage",
    UsageQuery,
    UsageList,
    "Requests, tokens and cost by day, key and model",
    pages=USAGE_PAGE,
    timeout_s=300,
)

LIST_EVENTS = _read("GET", "/events", m.EventQuery, m.EventList, "What the pool did lately, and why")
GET_OVERVIEW = _read(
    "GET", "/overview", m.EventQuery, m.PoolView, "Workers, models and events, with fresh figures", routine=True
)
GET_POOL = _read("GET", "/pool", v.PoolQuery, v.PoolUpdate, "The pool in brief, or its changes", routine=True)
SEARCH_EVENTS = _read("GET", "/events/search", v.EventSearch, m.EventList, "Search stored events", routine=True)
GET_TIMELINE = _read("GET", "/timeline", v.TimelineQuery, v.TimelineView, "What each instance did", routine=True)
LIST_REQUESTS = _read("GET", "/requests", RequestsQuery, PastRequests, "Search past requests", routine=True)
GET_REPORT = _read("GET", "/report", ReportQuery, PoolReport, "What the GPUs did", routine=True, timeout_s=60)
GET_TUNING = _read("GET", "/tuning", m.Nothing, Tuning, "The timers and limits, for a simulation", routine=True)
LIST_AUDIT = _read("GET", "/audit", AuditQuery, AuditList, "Who has changed what", routine=True, timeout_s=60)
BACK_UP = _administer("POST", "/backup", f.BackupQuery, f.BackupPart, "Read a part of a backup", timeout_s=60)

# A person's own keys.
CREATE_OWN_KEY = _own_keys(
    "POST", "/me/keys", p.OwnKeyRequest, NewKey, "Make a key of one's own, which is shown once", defines=True
)
LIST_OWN_KEYS = _own_keys("GET", "/me/keys", m.Nothing, m.KeyList, "List one's own keys", routine=True)
DELETE_OWN_KEY = _own_keys("DELETE", "/me/keys/{name}", m.ByName, m.Done, "Revoke a key of one's own")

# A router's own, under /admin.
GET_TRAFFIC = _dashboard("POST", "/traffic", v.TrafficQuery, v.History, "Some models' last minutes")
GET_FORM = _dashboard("GET", "/form", m.Nothing, v.ModelForm, "The fields of a model, for a form")
READ_MARKDOWN = _dashboard(
    "POST", "/markdown", v.MarkdownText, v.MarkdownTree, "Parse Markdown", needs=Permission.USE_PAGES
)

# A router's own, under /v1 and for any key.
OWN_USAGE = _for_clients(
    "GET", "/usage", OwnUsageQuery, OwnUsage, "The calling key's usage, and what is left of its budgets", routine=True
)
OWN_SETTINGS = _for_clients(
    "GET", "/me/settings", p.ClientQuery, p.ClientSettings, "The settings to paste into a client", routine=True
)
GET_ME = _for_clients("GET", "/me", m.Nothing, Identity, "The caller's name, role and team", routine=True)

# On a daemon's control socket. A router serves the first too, under /admin.
RELOAD = _daemon("POST", "/reload", m.Nothing, m.ReloadReply, "Read this host's config file again", timeout_s=60)
RESTART_DAEMON = Operation("POST", "/restart", m.Nothing, m.Done, "Hand over to a new poold", timeout_s=None)
HELD_LEASES = Operation(
    "GET", "/leases", m.Nothing, HeldLeases, "Count the requests of a draining daemon", routine=True, timeout_s=2
)
VERIFY = Operation("POST", "/verify", VerifyRequest, VerifyReport, "Try a model's sleep and wake", timeout_s=None)
STOP_DRAINING = Operation("POST", "/stop-draining", m.Nothing, m.Done, "End those requests", timeout_s=2)

# The manager's operations for other daemons.
REGISTER_WORKER = _internal("POST", "/workers/register", HostReport, HeartbeatReply, "Join the pool")
HEARTBEAT = _routine(
    "POST", "/workers/{worker_id}/heartbeat", HostReport, HeartbeatReply, "Report a host's state", timeout_s=5
)
REPORT_CHANGES = _routine(
    "POST", "/workers/{worker_id}/changes", HostReport, HeartbeatReply, "Report what has changed", timeout_s=5
)
SUBMIT = _internal("PUT", "/submissions/{node_id}", Submission, SubmissionReply, "Submit a file's models")
GET_PROTOCOL = _routine("GET", "/features", m.Nothing, ManagerProtocol, "State its protocol number")
WATCH_ROUTES = _routine("GET", "/routes", RouteQuery, RouteUpdate, "Wait for route changes", timeout_s=10)
JOIN = _manager("POST", "/hosts/join", j.JoinRequest, j.HostCertificate, "Use an invitation")
CERTIFY = _internal("POST", "/hosts/certify", j.CertificateRequest, j.HostCertificate, "Certify a key")
WATCH_HOSTS = _routine("GET", "/hosts", j.RosterQuery, j.Roster, "Wait for joined hosts")
KEEP_FORGOTTEN = _internal("POST", "/hosts/forgotten", j.Forgotten, m.Done, "Forget hosts again")
BEGIN_SIGN_IN = _internal("POST", "/sign-in/begin", p.Attempt, p.SignInUrl, "Get the provider's address")
FINISH_SIGN_IN = _internal(
    "POST", "/sign-in/finish", p.ProviderAnswer, p.SessionSecret, "Check its answer", timeout_s=45
)
KEEP_REVOKED = _internal("POST", "/revocations", Revocations, m.Done, "Repeat what a restore has undone")
SIGN_OUT = _internal("POST", "/sign-out", p.SessionSecret, m.Done, "End a session")
DEMAND = _routine("POST", "/demand/{alias}", m.ByAlias, m.Done, "Say that a request waits")
ADD_USAGE = _routine("POST", "/usage", UsageBatch, m.Done, "Add a router's counts")
ADD_REQUESTS = _routine("POST", "/requests", RequestBatch, m.Done, "Keep timings")
COPY_HISTORY = _routine("POST", "/past", CopyQuery, HistoryCopy, "Copy new timings")
REPORT_CANARY = _routine("POST", "/canary", CanaryReport, m.Done, "Add its figures")
LEASE_SHARES = _routine("POST", "/shares", ShareQuery, ShareUpdate, "Renew a router's shares of the limits")
# Routers of poold 0.1 ask for this in place of shares.
GET_SPENDING = _routine("GET", "/spending", SpendingQuery, SpendingUpdate, "What keys and teams have spent")
GET_REFERENCES = _routine("GET", "/weights/references", m.Nothing, WeightsReferences, "What models refer to")
CLAIM_DOWNLOAD = _routine("POST", "/weights/claim", f.DownloadClaim, f.DownloadTurn, "Take turns", timeout_s=3)

# The router has checked the client's key, and audits these calls.
WRITE_UPLOAD = _batch("POST", "/batch/write-upload", b.UploadChunk, m.Done, "Write a part of an upload")
END_UPLOAD = _batch("POST", "/batch/end-upload", b.UploadEnd, b.FileObject, "Make a file of an upload")
DROP_UPLOAD = _batch("POST", "/batch/drop-upload", b.UploadChunk, m.Done, "Remove an upload that has failed")
GET_FILE = _batch("POST", "/batch/get-file", b.OwnedId, b.FileObject, "Show a file")
READ_FILE = _batch("POST", "/batch/read-file", b.ChunkQuery, b.FileChunk, "Read a part of a file")
LIST_FILES = _batch("POST", "/batch/list-files", b.OwnedPage, b.ObjectPage, "List a key's files")
DELETE_FILE = _batch("POST", "/batch/delete-file", b.OwnedId, b.DeletedFile, "Delete a file")
CREATE_BATCH = _batch("POST", "/batch/create", b.BatchOrder, b.BatchObject, "Make a batch")
GET_BATCH = _batch("POST", "/batch/get", b.OwnedId, b.BatchObject, "Show a batch")
LIST_BATCHES = _batch("POST", "/batch/list", b.OwnedPage, b.ObjectPage, "List a key's batches")
CANCEL_BATCH = _batch("POST", "/batch/cancel", b.OwnedId, b.BatchObject, "Cancel a batch")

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

# The worker's operations. Here `alias` is an instance's name or id.
WORKER_HEALTH = _worker("GET", "/health", m.Nothing, m.WorkerHealth, "Liveness", routine=True)
WORKER_INFO = _worker("GET", "/info", m.Nothing, HostReport, "The host and its instances", routine=True, timeout_s=3)
START_INSTANCE = _worker("POST", "/instances/start", ModelSpec, m.StartReply, "Start a model here", status=202)
INSTANCE_STATUS = _worker("GET", "/instances/{alias}/status", m.ByAlias, InstanceReport, "Show an instance")
STOP_INSTANCE = _worker("POST", "/instances/{alias}/stop", m.ByAlias, m.Done, "Drain and stop", timeout_s=None)
SLEEP_INSTANCE = _worker(
    "POST", "/instances/{alias}/sleep", m.SleepRequest, m.SleepReply, "Drain and sleep", timeout_s=None
)
WAKE_INSTANCE = _worker("POST", "/instances/{alias}/wake", m.ByAlias, m.Done, "Wake", timeout_s=None)
INSTANCE_LOGS = _worker("GET", "/instances/{alias}/logs", m.LogQuery, m.LogPage, "Read its log", timeout_s=5)
OLD_LOGS = _worker_internal("POST", "/old-logs", v.OldLogQuery, m.LogPage, "Read a past log", timeout_s=5)
INSPECT_MODEL = _worker_internal(
    "POST", "/inspect", ModelSpec, ModelFacts, "Read a model's size from its files", timeout_s=40
)
GIVE_ORDERS = _worker_internal("POST", "/orders", Orders, HostReport, "Take a manager's orders")
PARDON_CRASH = _worker_internal("POST", "/instances/{alias}/pardon", CrashPardon, m.Done, "Blame a crash on a request")
ESTIMATE_TOKENS = _worker_routine(
    "GET",
    "/instances/{alias}/tokens",
    TokenQuery,
    TokenEstimate,
    "Estimate the tokens of a request that was cut short",
    timeout_s=3,
)
LEAD_MEMBER = _worker_routine(
    "POST", "/instances/{alias}/follow", MemberOrder, MemberState, "Keep in step with rank 0", timeout_s=3
)
CLEAR_GPUS = _worker_internal("POST", "/gpus/clear", f.ClearRequest, m.Done, "Overlook hardware errors")
HELD_WEIGHTS = _worker("GET", "/weights", m.Nothing, f.WeightsList, "List this host's weights", timeout_s=40)
FETCH_WEIGHTS = _worker_internal("POST", "/weights/pull", ModelSpec, f.WeightsList, "Begin a download")
END_FETCH = _worker_internal("POST", "/weights/cancel", f.PullCancel, f.WeightsList, "End a download")
OFFER_WEIGHTS = _worker_routine("POST", "/weights/offer", WeightsWish, WeightsOffer, "List files to copy", timeout_s=10)
NEWEST_COMMIT = _worker_internal(
    "POST", "/weights/commit", ModelSpec, f.NewestCommit, "Ask the Hub for a commit", timeout_s=15
)
DROP_WEIGHTS = _worker_internal(
    "POST", "/weights/remove", WeightsRemoval, f.WeightsList, "Remove weights", timeout_s=310
)

ADD_RESPONSE = _responses("POST", "/responses/add", r.NewResponse, m.Done, "Store a response")
EXTEND_RESPONSE = _responses("POST", "/responses/extend", r.ResponseState, m.Done, "Report on a background response")
READ_RESPONSE = _responses("POST", "/responses/read", r.OwnedResponse, r.ResponseJson, "Read a response")
READ_RESPONSE_EVENTS = _responses(
    "POST", "/responses/events", r.ResponseEventQuery, r.ResponseEvents, "Wait for its events"
)
READ_CONVERSATION = _responses(
    "POST", "/responses/conversation", r.OwnedResponse, r.Conversation, "Read all items of its chain"
)
READ_INPUT_ITEMS = _responses(
    "POST", "/responses/input-items", r.InputItemQuery, r.StoredItems, "Read a page of its input"
)
READ_ITEMS = _responses("POST", "/responses/items", r.ItemReferences, r.StoredItems, "Find items by their ids")
STOP_RESPONSE = _responses("POST", "/responses/cancel", r.OwnedResponse, r.ResponseJson, "Cancel a background response")
DROP_RESPONSE = _responses("POST", "/responses/delete", r.OwnedResponse, m.Done, "Delete a response")

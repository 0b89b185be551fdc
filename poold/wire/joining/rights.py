"""All that a host which has joined by invitation may call. It is refused any operation that is not listed here.

Beside these, it may use a worker's routes that need `Permission.CLUSTER` and are no operation, such as /proxy.
"""

from enum import Enum, auto

from poold.domain.errors import Code, PoolError
from poold.wire import operations as ops


class HostRight(Enum):
    FREELY = auto()
    """With any request, so none may be able to do harm."""
    AS_ITSELF = auto()
    """The request must be about the host that sends it, or bear the manager's seal.

    The manager checks that in manager/hosts/confinement.py, and a worker's handler checks the caller's `host`.
    """
    FOR_A_CALLER = auto()
    """The manager checks the credential that the host's router was given, and grants what that allows."""


_FREELY = (
    # A router follows the pool, reports on its requests, and signs people in.
    *(ops.GET_PROTOCOL, ops.WATCH_ROUTES, ops.WATCH_HOSTS, ops.DEMAND, ops.GET_REFERENCES),
    *(ops.ADD_REQUESTS, ops.REPORT_CANARY, ops.BEGIN_SIGN_IN, ops.FINISH_SIGN_IN, ops.SIGN_OUT),
    # It sends requests to any worker. A stored response is found only by its owner together with its random id.
    *(ops.ESTIMATE_TOKENS, ops.PARDON_CRASH, ops.ADD_RESPONSE, ops.EXTEND_RESPONSE, ops.STOP_RESPONSE),
    *(ops.READ_RESPONSE, ops.READ_RESPONSE_EVENTS, ops.READ_CONVERSATION, ops.READ_INPUT_ITEMS, ops.READ_ITEMS),
    ops.DROP_RESPONSE,
    # A worker copies weights from its peers.
    ops.OFFER_WEIGHTS,
    # This needs the manager's seal.
    ops.KEEP_FORGOTTEN,
)
_AS_ITSELF = (
    *(ops.REGISTER_WORKER, ops.HEARTBEAT, ops.SUBMIT, ops.CERTIFY, ops.ADD_USAGE, ops.LEASE_SHARES),
    *(ops.LEAD_MEMBER, ops.CLAIM_DOWNLOAD, ops.KEEP_REVOKED, ops.REPORT_CHANGES),
)
_FOR_A_CALLER = (*ops.ADMIN, *ops.OWN_KEYS, *ops.BATCH, ops.USAGE_PAGE)

HOST_RIGHTS: dict[object, HostRight] = {
    **dict.fromkeys(_FREELY, HostRight.FREELY),
    **dict.fromkeys(_AS_ITSELF, HostRight.AS_ITSELF),
    **dict.fromkeys(_FOR_A_CALLER, HostRight.FOR_A_CALLER),
}
"""By operation."""


def beyond_its_rights(host: str, action: str) -> PoolError:
    return PoolError(Code.FORBIDDEN, f"{host} has joined by invitation, and may not {action}.")

"""The HTTP headers that poold adds between its own daemons."""

OWN_ERROR_HEADER = "X-Poold-Error"
"""Marks a reply as poold's own, since an engine's errors have the same shape."""


SLOT_HEADER = "X-Poold-Slot"
"""In an interim reply to a router: "queued", and later the seconds spent waiting and waking."""

KEY_HEADER = "X-Poold-Key"
PRIORITY_HEADER = "X-Poold-Priority"
PATIENCE_HEADER = "X-Poold-Patience"
LINE_HEADER = "X-Poold-Line"
"""The method and the target of a request to one of a model's `paths`."""
METERED_HEADER = "X-Poold-Metered"
QUEUE_TIMEOUT_HEADER = "X-Poold-Queue-Timeout"
"""On `/v1/models`: the seconds for which a request may wait, so that a client can set its timeouts."""
BACKGROUND_HEADER = "X-Poold-Background"
"""Marks a batch line, and holds its `quiet_s`."""
CALLER_HEADER = "X-Poold-Principal"
"""In a call to a manager: for whom a router calls, as JSON."""
REFUSAL_HEADER = "X-Poold-Refusal"
"""A worker's error once more, for a router that asked for a WebSocket, and so reads no body."""

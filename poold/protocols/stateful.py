"""The members by which a request asks for a stored response, or continues one."""

from typing import Any

from msgspec import Raw

from poold.protocols.base import Fields


class StatefulFields(Fields, gc=False):
    input: Raw = Raw()
    store: Any = None
    previous_response_id: Any = None
    background: Any = None
    metadata: Any = None

"""The members by which a request asks for a stored response, or continues one."""

from typing import Any

from msgspec import Raw

from poold.domain.errors import invalid
from poold.protocols.base import Fields


class StatefulFields(Fields, gc=False):
    input: Raw = Raw()
    store: Any = None
    previous_response_id: Any = None
    background: Any = None
    metadata: Any = None

    def check(self) -> None:
        if self.previous_response_id or self.background:
            param = "background" if self.background else "previous_response_id"
            raise invalid(f"{param} needs stored responses, and poold keeps none. Send the whole input.", param)

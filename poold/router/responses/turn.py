"""One request of a chain, from when its history has been fetched until its response has been stored."""

import logging
from typing import Any

from attrs import asdict, define, evolve

from poold.domain.errors import PoolError
from poold.protocols.base import Json
from poold.protocols.sse import json_of
from poold.router.responses.holders import Holders, new_response_id
from poold.router.responses.items import array_of, for_later_turns
from poold.wire.responses import NewResponse, ResponseState
from poold.wire.routes import Target

log = logging.getLogger(__name__)


@define(kw_only=True)
class ChainTurn:
    holders: Holders
    owner: str
    parent: str | None
    history: bytes
    input: bytes
    """Both are items with commas between them."""
    session: str
    metadata: Any
    is_stored: bool
    is_background: bool
    holder: str = ""
    """A chain stays with one worker, so that one call can fetch it."""
    id: str = ""

    def settle_on(self, worker_id: str) -> None:
        """Give the response its id, and this worker as its holder unless it has one."""
        if self.is_stored and not self.id:
            self.holder = self.holder or worker_id
            self.id = new_response_id(self.owner, self.holder)

    def stamped(self, response: Json) -> Json:
        """The engine's response, with the members that the engine knows nothing of."""
        own = {"store": self.is_stored, "background": self.is_background, "previous_response_id": self.parent}
        return response | own | {name: value for name, value in (("id", self.id), ("metadata", self.metadata)) if value}

    def state_of(self, response: Json, target: Target | None) -> ResponseState:
        """For a response that has ended."""
        return ResponseState(
            owner=self.owner,
            id=self.id,
            response=json_of(response),
            output=for_later_turns(response.get("output")),
            instance=target.id if target else "",
        )

    async def finish(self, response: Json, target: Target | None) -> Json:
        """Returns what the client is to get. A reply is not lost because it cannot be stored, but it says so."""
        response = self.stamped(response)
        if self.is_stored:
            try:
                await self.store(self.state_of(response, target), target)
            except PoolError as error:
                log.warning("A response could not be stored. %s", error.message)
                return response | {"store": False}
        return response

    async def store(self, state: ResponseState, target: Target | None) -> None:
        new = NewResponse(**asdict(state), parent=self.parent, input=array_of(self.input), session=self.session)
        self.holder = await self.holders.add(self.holder, new, self._whole, target.worker_id if target else None)

    def _whole(self, new: NewResponse) -> NewResponse:
        return evolve(new, parent=None, input=array_of(self.history, self.input))

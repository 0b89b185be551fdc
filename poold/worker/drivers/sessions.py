"""The HTTP sessions for control calls. Each running engine has one, which knows its socket and its key."""

import aiohttp

from poold.net.address import Address
from poold.net.websocket import refuse_redirects


class ControlSessions:
    def __init__(self) -> None:
        self._open: dict[Address, aiohttp.ClientSession] = {}

    def to(self, address: Address) -> aiohttp.ClientSession:
        if address not in self._open:
            # A kept connection could be closed by the engine just as a sleep or wake is sent on it.
            connector = (
                aiohttp.UnixConnector(address.socket, limit=0, force_close=True)
                if address.socket
                else aiohttp.TCPConnector(limit=0, force_close=True)
            )
            self._open[address] = aiohttp.ClientSession(
                connector=connector,
                headers=address.headers,
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                middlewares=[refuse_redirects],
            )
        return self._open[address]

    async def close(self, *addresses: Address) -> None:
        """Those to these addresses, or else all."""
        for address in addresses or list(self._open):
            if session := self._open.pop(address, None):
                await session.close()

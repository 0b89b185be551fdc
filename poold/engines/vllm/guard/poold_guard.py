"""A key on every route of vLLM, whose own --api-key leaves /sleep and many others open.

vLLM's Python imports this file, and lacks poold's modules.
"""

import hmac
import os
from typing import Any

KEY_VARIABLE = "POOLD_ENGINE_KEY"


class RequireKey:
    """ASGI middleware. vLLM would apply a function only to HTTP, and leave its WebSockets open."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = next((value for name, value in scope.get("headers", ()) if name == b"authorization"), b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error":"Unauthorized"}'})

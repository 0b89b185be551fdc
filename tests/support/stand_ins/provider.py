"""An OpenID provider on loopback that checks what a real one checks, and can be told to send a wrong ID token."""

import base64
import hashlib
import secrets
import time
from contextlib import asynccontextmanager

from aiohttp import BasicAuth, web
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet
from yarl import URL

from tests.support.pool import Reply
from tests.support.waiting import free_ports

CLIENT_ID, CLIENT_SECRET = "poold", "the-client-secret"


class StandInProvider:
    def __init__(self):
        self.port = free_ports(1)[0]
        self.issuer = f"http://127.0.0.1:{self.port}"
        self.key = self.signing_key = ECKey.generate_key("P-256", {"kid": "1"})
        self.claims = {"sub": "nobody"}
        """Of whoever signs in next. They replace the right ones in the ID token."""
        self.user_info = {}
        self._grants = {}

    @property
    def table(self):
        return {"issuer": self.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}

    @asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._discovery)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        app.router.add_get("/keys", self._keys)
        app.router.add_get("/userinfo", self._user_info)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port).start()
        self.stop = runner.cleanup
        try:
            yield self
        finally:
            await runner.cleanup()

    async def begin(self, node, query=""):
        """The cookie of a browser that has been to the provider, and the path and query that it is sent back to."""
        begun = await node.get(f"/auth/login{query}", headers={}, allow_redirects=False)
        assert begun.status == 302, begun
        async with node.session.get(begun.headers["Location"], allow_redirects=False) as reply:
            return {"Cookie": begun.headers["Set-Cookie"].partition(";")[0]}, URL(reply.headers["Location"]).relative()

    async def answer(self, node, subject, groups, query="", **claims) -> Reply:
        self.claims = {"sub": subject, "groups": groups} | claims
        cookie, back = await self.begin(node, query)
        return await node.get(str(back), headers=cookie, allow_redirects=False)

    async def sign_in(self, node, subject, groups=("staff",), **claims):
        """The headers that a page of the pool sends afterwards."""
        reply = await self.answer(node, subject, groups, **claims)
        assert reply.status == 302, reply
        [cookie] = (each for each in reply.headers.getall("Set-Cookie") if each.startswith("poold_session="))
        return {"Cookie": cookie.partition(";")[0], "Origin": node.config["router"]["public_url"]}

    async def _discovery(self, _):
        paths = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
        urls = {name: f"{self.issuer}/{path}" for name, path in (paths | {"userinfo_endpoint": "userinfo"}).items()}
        return web.json_response(urls | {"issuer": self.issuer, "id_token_signing_alg_values_supported": ["ES256"]})

    async def _authorize(self, request):
        asked = request.query
        assert (asked["client_id"], asked["response_type"], asked["code_challenge_method"]) == (
            CLIENT_ID,
            "code",
            "S256",
        )
        assert asked["scope"] == "openid profile email"
        self._grants[code := secrets.token_hex()] = asked, self.claims
        raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"]))

    async def _token(self, request):
        form, client = await request.post(), BasicAuth.decode(request.headers["Authorization"])
        if (client.login, client.password) != (CLIENT_ID, CLIENT_SECRET):
            return web.json_response({"error": "invalid_client"}, status=401)
        asked, claims = self._grants.pop(form["code"], ({}, None))
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        if (asked.get("code_challenge"), asked.get("redirect_uri")) != (challenge.rstrip("="), form["redirect_uri"]):
            return web.json_response({"error": "invalid_grant"}, status=400)
        now = int(time.time())
        right = {"iss": self.issuer, "aud": CLIENT_ID, "iat": now, "exp": now + 300, "nonce": asked["nonce"]}
        token = jwt.encode({"alg": "ES256", "kid": "1"}, right | claims, self.signing_key)
        return web.json_response({"id_token": token, "access_token": claims["sub"], "token_type": "Bearer"})

    async def _keys(self, _):
        return web.json_response(KeySet([self.key]).as_dict(private=False))

    async def _user_info(self, request):
        return web.json_response({"sub": request.headers["Authorization"].removeprefix("Bearer ")} | self.user_info)

"""The OpenID Connect provider: discovery, the code flow with PKCE, and checked ID tokens. Authlib does all three."""

import logging
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client

from poold.config.oidc import OidcConfig
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.wire.access.people import Attempt

_TIMEOUT_S = 8
_CLOCK_SKEW_S = 30

# It logs every request.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class _Client(AsyncOAuth2Mixin[httpx2.Response], AsyncOpenIDMixin, BaseApp[Any]):
    client_cls = AsyncOAuth2Client


class Provider:
    def __init__(self, config: OidcConfig) -> None:
        """This blocks, since it reads the system's certificates."""
        self.config = config
        self._tls = ssl.create_default_context()

    async def sign_in_url(self, attempt: Attempt) -> str:
        client = self._client()
        with self._failures():
            # Some providers send groups only for this scope, and others refuse it.
            offered = (await client.load_server_metadata()).get("scopes_supported") or ()
            scope = "openid profile email" + " groups" * ("groups" in offered)
            made = await client.create_authorization_url(
                attempt.redirect_uri,
                scope=scope,
                state=attempt.state,
                nonce=attempt.nonce,
                code_verifier=attempt.verifier,
            )
        return str(made["url"])

    async def claims(self, attempt: Attempt, code: str) -> Mapping[str, Any]:
        client = self._client()
        with self._failures():
            token = await client.fetch_access_token(attempt.redirect_uri, code=code, code_verifier=attempt.verifier)
            claims = await client.parse_id_token(token, attempt.nonce, leeway=_CLOCK_SKEW_S)
            if claims is None:
                raise PoolError(Code.FORBIDDEN, "The provider sent no ID token.")
            if self.config.groups_in(claims) or "userinfo_endpoint" not in client.server_metadata:
                return claims
            return {**claims, **await client.userinfo(token={**token, "userinfo": claims}), "iss": claims["iss"]}

    def _client(self) -> _Client:
        """A client keeps the provider's keys, so each sign-in gets a new one, and no withdrawn key stays trusted."""
        config = self.config
        return _Client(
            FrameworkIntegration("poold"),
            client_id=config.client_id,
            client_secret=config.client_secret,
            server_metadata_url=f"{str(config.issuer).rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "timeout": _TIMEOUT_S, "verify": self._tls},
        )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except AuthlibBaseError as error:
            raise PoolError(Code.FORBIDDEN, f"The sign-in is refused: {str(error)[:300]}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0] or "it does not answer in time"
            message = f"The sign-in provider {shown(self.config.issuer)} cannot be used: {cause}. Keys still work."
            raise PoolError(Code.PROVIDER_UNAVAILABLE, message) from None

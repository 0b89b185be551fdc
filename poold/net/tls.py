"""TLS for listeners, and towards peers."""

import ssl

from poold.config.schema import Config, TlsConfig
from poold.domain.errors import StartupError


def server_tls(config: Config) -> ssl.SSLContext | None:
    return load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), config) if config.tls.cert else None


def load_certificate(context: ssl.SSLContext, config: Config) -> ssl.SSLContext:
    tls = config.tls
    assert tls.cert
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        files = f"tls.cert {tls.cert} and tls.key {tls.key}"
        fix = "Give a PEM certificate and its unencrypted key"
        raise StartupError(f"{config.origin}: {files} cannot be used: {error.strerror}. {fix}.") from None
    return context


def client_tls(tls: TlsConfig, origin: str) -> ssl.SSLContext | None:
    """None means that the system's certificate authorities are used."""
    if not tls.ca:
        return None
    try:
        return ssl.create_default_context(cafile=tls.ca)
    except OSError as error:
        fix = "Give the PEM certificate of the authority that signed the peers"
        raise StartupError(f"{origin}: tls.ca {tls.ca} cannot be used: {error.strerror}. {fix}.") from None


class Certificate:
    """A listener cannot change its TLS context, so each handshake switches to the latest one."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.listening = self.latest = context
        context.sni_callback = self._pass_on

    def _pass_on(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self.latest

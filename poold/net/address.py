"""Where a server listens."""

from attrs import field, frozen

LOOPBACK = "127.0.0.1"


@frozen
class Address:
    host: str = "localhost"
    port: int = 80
    socket: str | None = None
    """The path of a Unix socket. The host and the port then only fill URLs."""
    key: str | None = field(default=None, repr=False)

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

"""Where a server listens."""

from attrs import frozen

LOOPBACK = "127.0.0.1"


@frozen
class Address:
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

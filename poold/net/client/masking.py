"""Keeps the pool's secrets out of a remote service's replies, since a service may repeat what it was sent."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from poold.domain.inference import Event, Sink, SinkWrapper, Source

# Shorter keys, such as "EMPTY", are no secrets, and masking them would garble answers.
_SHORTEST = 8


class Secrets:
    def __init__(self, values: Iterable[str]) -> None:
        bare = {each.removeprefix("Bearer ").encode() for each in values}
        self._values = sorted((each for each in bare if len(each) >= _SHORTEST), key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        """The length stays, since it may have been announced."""
        for secret in self._values:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def may_begin_at(self, data: bytes) -> int:
        """Where an end of the data begins that could be the beginning of a secret."""
        ends = ((at, each) for each in self._values for at in range(max(len(data) - len(each) + 1, 0), len(data)))
        return min((at for at, secret in ends if secret.startswith(data[at:])), default=len(data))


class Masked(SinkWrapper):
    def __init__(self, sink: Sink, secrets: Secrets) -> None:
        super().__init__(sink)
        self._secrets, self._mask = secrets, secrets.mask
        self._held = b""

    def write(self, events: Sequence[Event]) -> None:
        self._inner.write([replace(each, data=self._mask(each.data)) for each in events])

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        self._inner.begin_body(status, self._mask(content_type), length, source, self._mask(headers))

    def write_body(self, data: bytes) -> None:
        data = self._mask(self._held + data)
        cut = self._secrets.may_begin_at(data)
        self._held = data[cut:]
        if cut:
            self._inner.write_body(data[:cut])

    def flush(self) -> None:
        if self._held:
            self._inner.write_body(self._held)

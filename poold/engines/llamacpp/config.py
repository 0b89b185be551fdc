"""The table `[llamacpp]`."""

from attrs import field, frozen

from poold.domain import checks
from poold.domain.checks import must_be


@frozen(kw_only=True)
class LlamaCppRuntime:
    """One installation of llama.cpp."""

    command: tuple[str, ...] = field(
        default=("llama-server",), validator=must_be('a program with its arguments, such as ["llama-server"]', len)
    )
    image: str | None = field(default=None, validator=checks.image)


@frozen(kw_only=True)
class LlamaCppConfig(LlamaCppRuntime):
    runtimes: dict[str, LlamaCppRuntime] = field(factory=dict, validator=checks.names)

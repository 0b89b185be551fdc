"""The table `[vllm]`."""

from attrs import field, frozen

from poold.domain import checks


@frozen(kw_only=True)
class Runtime:
    """One installation of vLLM."""

    python: str | None = None
    command: tuple[str, ...] = ()
    image: str | None = field(default=None, validator=checks.image)


@frozen(kw_only=True)
class VllmConfig(Runtime):
    standby: bool = True
    """Start engines by forking a process that has vLLM imported."""
    runtimes: dict[str, Runtime] = field(factory=dict, validator=checks.names)

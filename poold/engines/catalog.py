"""Every registered engine, set up for one host."""

from collections.abc import Mapping

from poold.config.schema import Config
from poold.domain.models.rules import EngineRules
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Engine, Installation
from poold.engines.fake import Fake
from poold.engines.registry import ENGINES

# Engines must not get poold's secrets or systemd's channels. An engine with an API key would refuse relayed requests.
_NOT_FOR_CHILDREN = ("POOLD_", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "VLLM_API_KEY", "LLAMA_API_KEY")


class Catalog:
    def __init__(self, config: Config, environ: Mapping[str, str]) -> None:
        self.environ = {name: value for name, value in environ.items() if not name.startswith(_NOT_FOR_CHILDREN)}
        """What child processes inherit."""
        engines: list[type[Engine]] = [*ENGINES.values(), Fake]
        self._engines: dict[type[EngineRules], Engine] = {
            engine: engine.from_config(config, self.environ) for engine in engines
        }

    def reconfigure(self, config: Config) -> None:
        for engine in self._engines.values():
            engine.reconfigure(config)

    def engine_for(self, spec: ModelSpec) -> Engine:
        return self._engines[spec.rules]

    def runtimes(self) -> tuple[str, ...]:
        return tuple(name for engine in self._engines.values() for name in engine.runtimes())

    async def installed(self) -> tuple[str, ...]:
        return tuple([str(name) for name, engine in ENGINES.items() if await self._engines[engine].installed()])

    async def installations(self) -> list[Installation]:
        return [each for engine in self._engines.values() for each in await engine.installations()]

"""Every registered engine, set up for one host."""

from collections.abc import Mapping

from poold.config.schema import Config
from poold.domain.models.spec import Spec
from poold.engines.base import Engine, Installation
from poold.engines.registry import ENGINES, stand_in

# Engines must not get poold's secrets or systemd's channels. An engine with an API key would refuse relayed requests.
_NOT_FOR_CHILDREN = ("POOLD_", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "VLLM_API_KEY", "LLAMA_API_KEY")


class Catalog:
    def __init__(self, config: Config, environ: Mapping[str, str]) -> None:
        self.environ = {name: value for name, value in environ.items() if not name.startswith(_NOT_FOR_CHILDREN)}
        """What child processes inherit."""
        self._config = config
        self._engines = {name: engine(config.engine_tables.get(name), self.environ) for name, engine in ENGINES.items()}
        simulated = config.worker.simulated_gpus, config.simulated_gpus_dir
        self._fakes = {name: stand_in(name)(simulated, self.environ) for name in ENGINES}

    def reconfigure(self, config: Config) -> None:
        self._config = config
        for name, table in config.engine_tables.items():
            self._engines[name].config = table

    def engine_for(self, spec: Spec) -> Engine:
        return (self._fakes if spec.fake else self._engines)[spec.engine]

    def runtimes(self) -> tuple[str, ...]:
        """The values that a spec's `runtime` can have on this host."""
        return tuple(name for table in self._config.engine_tables.values() for name in table.runtimes)

    async def installed(self) -> tuple[str, ...]:
        return tuple([name for name, engine in self._engines.items() if await engine.installed()])

    async def installations(self) -> list[Installation]:
        found = [await engine.installations(self._needs(name)) for name, engine in self._engines.items()]
        return [each for copies in found for each in copies]

    def _needs(self, engine: str) -> bool:
        """Not if the config has only other engines' models, or simulated GPUs for fake ones."""
        specs = self._config.models.values()
        is_used = not specs or any(spec.rules.name == engine and not spec.runtime for spec in specs)
        return is_used and not self._config.worker.simulated_gpus

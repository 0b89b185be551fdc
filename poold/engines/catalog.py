"""The engines that a worker can run."""

from collections.abc import Mapping

from poold.config.schema import Config
from poold.domain.spec import EngineName, ModelSpec
from poold.engines.base import Engine
from poold.engines.fake import Fake
from poold.engines.llamacpp import LlamaCpp
from poold.engines.vllm import Vllm

# systemd's channels belong to poold alone, and an engine that asked for a key would refuse the relay.
_NOT_FOR_CHILDREN = ("POOLD_", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "VLLM_API_KEY", "LLAMA_API_KEY")


class Catalog:
    def __init__(self, config: Config, environ: Mapping[str, str]) -> None:
        self.environ = {name: value for name, value in environ.items() if not name.startswith(_NOT_FOR_CHILDREN)}
        """What child processes inherit."""
        self._fake = Fake(config.worker.simulated_gpus, config.state_dir / "simulated-gpus", self.environ)
        self._vllm = Vllm(config.vllm, self.environ)
        self._llamacpp = LlamaCpp(config.llamacpp, self.environ)
        self._engines: dict[EngineName, Engine] = {EngineName.VLLM: self._vllm, EngineName.LLAMACPP: self._llamacpp}

    def reconfigure(self, config: Config) -> None:
        self._vllm.config = config.vllm
        self._llamacpp.config = config.llamacpp

    def engine_for(self, spec: ModelSpec) -> Engine:
        return self._fake if spec.fake else self._engines[spec.engine]

    async def installed(self) -> tuple[str, ...]:
        return tuple([name.value for name, engine in self._engines.items() if await engine.installed()])

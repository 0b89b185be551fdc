"""What a new leader waits for before it places models."""

from poold.config.schema import Config
from poold.manager.state.registry import Registry


class RollCall:
    def __init__(self, registry: Registry, config: Config) -> None:
        self.awaited = set(registry.workers)
        """The known workers that have neither reported nor timed out."""
        self.is_gathering = not registry.workers and bool(config.cluster.managers or config.manager.etcd)
        """The store is new, and the first worker to join would get every model."""
        self._earlier_models = set(registry.models)

    def may_place(self, alias: str) -> bool:
        """A model from before this term may be running on a worker that has yet to report."""
        return not self.is_gathering and not (self.awaited and alias in self._earlier_models)

"""Where a model's files are, and how its engine reads them."""

from collections.abc import Callable, Mapping
from pathlib import Path

from attrs import frozen

from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.spec import Spec, is_absolute, is_hub_id
from poold.util.home import expand_home
from poold.weights.folder import Rigour

Progress = Callable[[str], None]


class Unobtainable(EngineFailure):
    """This host cannot get a model's weights, though another might."""


class OutOfReach(Unobtainable):
    """The weights are not here whole, and the Hub cannot supply them."""


@frozen
class ModelSource:
    spec: Spec
    exists: bool = True
    """There are files, in a folder or on the Hub, from which the model can be sized."""
    revision: str | None = None
    """The Hub's branch, tag or commit that is asked for."""
    cache_dir: str | None = None
    rigour: Rigour = Rigour.FULL
    gguf: bool = False
    projector: bool = False
    """A GGUF model needs the projector that lies beside it."""
    draft: str | None = None
    """The Hub id or the path of a further model that the engine loads."""

    @property
    def is_from_hub(self) -> bool:
        return self.exists and not self.spec.model_path

    @property
    def names(self) -> tuple[str, ...]:
        """The Hub ids and paths of all that the engine loads, the model itself first."""
        return tuple(filter(None, [self.spec.model_path or self.spec.hub_id, *self.spec.loras.values(), self.draft]))

    def at(self, commit: str | None) -> tuple[str, ...]:
        """`names`, with the model's own Hub id as `org/name@commit`."""
        return tuple(f"{name}@{commit}" if commit and name == self.spec.hub_id else name for name in self.names)

    def cache(self, environ: Mapping[str, str]) -> Path:
        return Path(self.cache_dir or hub_cache({**environ, **self.spec.env}))

    def of_draft(self) -> "ModelSource":
        draft = self.draft or ""
        if not (is_absolute(draft) or is_hub_id(draft)):
            raise EngineFailure(f"The draft model {draft!r} is neither an absolute path nor a Hub id.", Retry.NEVER)
        name, path = (None, draft) if is_absolute(draft) else (draft, None)
        spec = Spec(alias=self.spec.alias, engine=self.spec.engine, model_name=name, model_path=path, env=self.spec.env)
        return ModelSource(spec, cache_dir=self.cache_dir)


def hub_cache(environ: Mapping[str, str]) -> Path:
    """Where a process with this environment keeps the Hub's models."""
    home = environ.get("HF_HOME") or Path(environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    return Path(expand_home(environ.get("HF_HUB_CACHE") or str(Path(home) / "hub")))

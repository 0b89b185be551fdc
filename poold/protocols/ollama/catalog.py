"""Ollama's names, and what it tells about a model."""

import hashlib
import json
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from attrs import field, frozen

from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.profile import Profile, WeightsKind
from poold.domain.presets import Preset
from poold.protocols.base import Json

API_VERSION = "0.24.0"
"""The release of Ollama that the tests compare with. Clients choose their features by it."""

_DEFAULT_SOURCE = "registry.ollama.ai/"
_CAPABILITIES = {
    "chat": "completion",
    "tools": "tools",
    "vision": "vision",
    "reasoning": "thinking",
    "embeddings": "embedding",
}
_PARAMETERS = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "max_tokens": "num_predict"}
# Clients find the context under the architecture's name, so a model whose files poold does not read needs one too.
_UNKNOWN_FAMILY = "poold"
# Ollama's default. A model really sleeps when the pool needs its memory, or by its own settings.
_NOMINAL_KEEP_ALIVE_S = 300


@frozen(kw_only=True)
class OllamaModel:
    """A name of the pool: a model, an alias, an adapter or a split."""

    name: str
    profile: Profile
    created_at: float = 0
    defaults: Preset = field(factory=dict)
    system_prompt: str | None = None
    is_awake: bool = False
    is_foreign: bool = False
    """It is a command or a remote service."""

    @property
    def tagged(self) -> str:
        return self.name if ":" in self.name else f"{self.name}:latest"

    @property
    def family(self) -> str:
        return (self.profile.kind and self.profile.kind.family) or _UNKNOWN_FAMILY

    def require(self, capability: str) -> None:
        """Only a model's files prove that it lacks something. Clients look for these words."""
        if self.profile.weights_bytes and self.profile.capabilities and capability not in self.profile.capabilities:
            raise invalid(f'"{self.tagged}" does not support {_CAPABILITIES[capability]}', "model")

    def as_tag(self) -> Json:
        return self._entry() | {"modified_at": timestamp(self.created_at)}

    def as_running(self) -> Json:
        return self._entry() | {
            "expires_at": timestamp(time.time() + _NOMINAL_KEEP_ALIVE_S),
            "size_vram": self.profile.gpu_bytes,
            "context_length": self.profile.max_model_len or 0,
        }

    def as_shown(self) -> Json:
        about: Json = {"general.architecture": self.family, "general.basename": self.name}
        if self.profile.max_model_len:
            about[f"{self.family}.context_length"] = self.profile.max_model_len
        # Clients hide a model that can do nothing, and most servers of which poold knows nothing can chat.
        capabilities = self.profile.capabilities or ("chat", "tools")
        texts = {"system": self.system_prompt, "parameters": "\n".join(self._parameters())}
        return {name: text for name, text in texts.items() if text} | {
            "modelfile": f"FROM {self.tagged}\n",
            "template": "{{ .Prompt }}",
            "details": self._details(),
            "model_info": about,
            "tensors": [],
            "capabilities": [theirs for ours, theirs in _CAPABILITIES.items() if ours in capabilities],
            "modified_at": timestamp(self.created_at),
        }

    def _entry(self) -> Json:
        return {
            "name": self.tagged,
            "model": self.tagged,
            "size": self.profile.weights_bytes,
            "digest": hashlib.sha256(f"{self.name} {self.created_at}".encode()).hexdigest(),
            "details": self._details(),
        }

    def _details(self) -> Json:
        kind = self.profile.kind or WeightsKind()
        return {
            "parent_model": "",
            "format": kind.format,
            "family": self.family,
            "families": [self.family],
            "parameter_size": kind.parameter_size,
            "quantization_level": kind.quantisation,
        }

    def _parameters(self) -> list[str]:
        pairs = [(theirs, self.defaults[ours]) for ours, theirs in _PARAMETERS.items() if ours in self.defaults]
        stops = self.defaults.get("stop", [])
        pairs += [("stop", each) for each in (stops if isinstance(stops, list) else [stops])]
        return [f"{name:<30} {json.dumps(value, ensure_ascii=False)}" for name, value in pairs]


def name_among(names: Iterable[str], asked: str) -> str:
    """Ollama ignores case, and fills in its own registry and the tag `latest`."""
    by_spelling = {_plain(name): name for name in names}
    if found := by_spelling.get(_plain(asked)):
        return found
    hint = did_you_mean(asked, by_spelling.values()) or " To add one, run `poold models add`."
    raise PoolError(Code.MODEL_NOT_FOUND, f"model {shown(asked)} not found.{hint}", param="model")


def _plain(name: str) -> str:
    return name.lower().removeprefix(_DEFAULT_SOURCE).removeprefix("library/").removesuffix(":latest")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

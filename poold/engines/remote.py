"""Someone else's OpenAI-compatible service as an `Engine`. Nothing is launched for it."""

from poold.domain.checks import FieldError
from poold.domain.models.allocation import Allocation
from poold.domain.models.spec import Spec
from poold.engines.base import Command, Engine
from poold.engines.rules import is_set

_ABOUT_A_PROCESS = "model_path gpu_id tensor_parallel_size gpu_memory_utilization exclusive args env"


class Remote(Engine):
    name = "remote"
    is_remote = is_foreign = True
    needs_installing = needs_memory = False
    telltale = "url"
    own_fields = ("url", "api_key", "served_name")

    @classmethod
    def check(cls, spec: Spec) -> None:
        if not spec.url:
            raise FieldError("url", "is required: the service's base, such as https://api.example.com/v1")
        if spec.url.rstrip("/").endswith("/chat/completions"):
            raise FieldError("url", "must be the service's base. Leave out /chat/completions")
        if spec.model_name:
            raise FieldError("model_name", "is not for a remote service. Its name for the model goes in served_name")
        for name in (*_ABOUT_A_PROCESS.split(), *(["memory_gib"] if spec.memory_gib else [])):
            if is_set(spec, name):
                raise FieldError(name, "has no effect on a remote service")

    @classmethod
    def takes(cls, field: str) -> bool:
        return field not in (*_ABOUT_A_PROCESS.split(), "model_name", "memory_gib")

    async def command(self, spec: Spec, allocation: Allocation, port: int) -> Command:
        raise TypeError("A remote service is not launched.")

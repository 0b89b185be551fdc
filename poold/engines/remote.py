"""Someone else's OpenAI-compatible service as an `Engine`. Nothing is launched for it."""

import re

from poold.domain.checks import FieldError
from poold.domain.models.allocation import Allocation
from poold.domain.models.spec import Spec
from poold.engines.base import Command, Engine
from poold.engines.rules import is_set

_ABOUT_A_PROCESS = "model_path gpu_id tensor_parallel_size gpu_memory_utilization exclusive args env"
_OWN_HEADERS = {"host", "connection", "content-length", "content-type", "transfer-encoding", "accept-encoding"}


class Remote(Engine):
    name = "remote"
    is_remote = is_foreign = True
    needs_installing = needs_memory = False
    telltale = "url"
    own_fields = ("url", "api_key", "api_key_env", "headers", "drop_params", "served_name")

    @classmethod
    def check(cls, spec: Spec) -> None:
        if not spec.url:
            raise FieldError("url", "is required: the service's base, such as https://api.example.com/v1")
        if spec.url.partition("?")[0].rstrip("/").endswith("/chat/completions"):
            raise FieldError("url", "must be the service's base. Leave out /chat/completions")
        _check_access(spec)
        if needed := {"model", "stream"}.intersection(spec.drop_params):
            raise FieldError("drop_params", f"must not hold {min(needed)}, without which poold cannot read the reply")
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


def _check_access(spec: Spec) -> None:
    # The value is not shown, since it may be the key itself.
    if spec.api_key_env is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", spec.api_key_env):
        raise FieldError("api_key_env", "must be the name of a variable, such as OPENAI_API_KEY")
    if spec.api_key and spec.api_key_env:
        raise FieldError("api_key_env", "has no effect beside api_key; keep one of them")
    for name, value in spec.headers.items():
        if name.lower() in _OWN_HEADERS:
            raise FieldError("headers", f"must not set {name}, which poold sets itself")
        if "{key}" in value and not (spec.api_key or spec.api_key_env):
            raise FieldError("headers", f"has {{key}} in {name}, which needs api_key or api_key_env")

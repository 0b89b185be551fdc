"""Finds the OpenAI-compatible address of the service behind a deployment, and how to present its key."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote

from poold.cli.importers.draft import Note
from poold.cli.importers.litellm.source import LeftOut, UnsetVariable, Variables, variable_in
from poold.cli.importers.yaml_file import table, text
from poold.domain.checks import shown


class _Provider(NamedTuple):
    variables: str
    """How the names of its variables begin, as in OPENAI_API_KEY and OPENAI_API_BASE."""
    base: str = ""
    path: str = ""
    """What follows the base in its OpenAI-compatible routes, where LiteLLM uses other ones."""


_OPENAI = _Provider("OPENAI", "https://api.openai.com/v1")
_OLLAMA = _Provider("OLLAMA", "http://localhost:11434", "/v1")
_COHERE = _Provider("COHERE", "https://api.cohere.ai", "/compatibility/v1")
_PROVIDERS = {
    "openai": _OPENAI,
    "text-completion-openai": _OPENAI,
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "cohere": _COHERE,
    "cohere_chat": _COHERE,
    "anthropic": _Provider("ANTHROPIC", "https://api.anthropic.com", "/v1"),
    "gemini": _Provider("GEMINI", "https://generativelanguage.googleapis.com/v1beta", "/openai"),
    "mistral": _Provider("MISTRAL", "https://api.mistral.ai", "/v1"),
    "bedrock": _Provider("AWS_BEDROCK", path="/openai/v1"),
    "azure_text": _Provider("AZURE"),
    "vllm": _Provider("HOSTED_VLLM"),
    "together_ai": _Provider("TOGETHERAI", "https://api.together.ai/v1"),
    "perplexity": _Provider("PERPLEXITYAI", "https://api.perplexity.ai"),
    "huggingface": _Provider("HUGGINGFACE", "https://router.huggingface.co", "/v1"),
    "llamafile": _Provider("LLAMAFILE", "http://127.0.0.1:8080/v1"),
} | {
    name: _Provider(name.upper(), base)
    for name, base in {
        **dict.fromkeys(("azure", "azure_ai", "hosted_vllm", "litellm_proxy", "lm_studio", "databricks"), ""),
        **dict.fromkeys(("custom_openai", "openai_like", "infinity", "xinference"), ""),
        "ai21": "https://api.ai21.com/studio/v1",
        "cerebras": "https://api.cerebras.ai/v1",
        "codestral": "https://codestral.mistral.ai/v1",
        "dashscope": "https://dashscope.aliyuncs.com/compatible-mode/v1",
        "deepinfra": "https://api.deepinfra.com/v1/openai",
        "deepseek": "https://api.deepseek.com/beta",
        "fireworks_ai": "https://api.fireworks.ai/inference/v1",
        "github": "https://models.inference.ai.azure.com",
        "groq": "https://api.groq.com/openai/v1",
        "jina_ai": "https://api.jina.ai/v1",
        "minimax": "https://api.minimax.io/v1",
        "moonshot": "https://api.moonshot.ai/v1",
        "nebius": "https://api.studio.nebius.ai/v1",
        "novita": "https://api.novita.ai/v3/openai",
        "nvidia_nim": "https://integrate.api.nvidia.com/v1",
        "openrouter": "https://openrouter.ai/api/v1",
        "sambanova": "https://api.sambanova.ai/v1",
        "vercel_ai_gateway": "https://ai-gateway.vercel.sh/v1",
        "voyage": "https://api.voyageai.com/v1",
        "xai": "https://api.x.ai/v1",
        "zai": "https://api.z.ai/api/paas/v4",
    }.items()
}
_WITH_OWN_APIS = re.compile(
    r"vertex_ai.*|sagemaker.*|watsonx.*|replicate|triton|oci|github_copilot|chatgpt|auto_router"
)
_BY_MODEL = {
    "openai": r"(ft:)?(gpt-|chatgpt-|o\d|text-embedding-(3|ada)|dall-e|whisper-|tts-|omni-moderation|davinci|babbage)",
    "anthropic": r"claude-",
    "cohere": r"command|embed-(english|multilingual)",
    "bedrock": r"((us|eu|apac|global)\.)?(anthropic|amazon|meta|mistral|cohere|ai21)\.",
    "vertex_ai": r"gemini-",
}
ADDRESS = ("model", "custom_llm_provider", "api_base", "base_url", "api_version", "aws_region_name", "organization")
"""The parameters whose values are written out, so that their variables must be set at the import."""
_AZURE_KEY = {"api-key": "{key}"}
_CAVEATS = {
    "anthropic": "Anthropic offers /v1/chat/completions only for evaluation, and ignores some parameters there.",
    "bedrock": "poold does not sign requests. This needs a Bedrock API key, and a model with Bedrock's OpenAI API.",
}


def service_of(params: dict[str, Any], variables: Variables, note: Note) -> dict[str, Any]:
    """The fields of a remote model. This removes the keys that it carries over from `params`."""

    def take(*keys: str) -> str:
        values = [params.pop(key, None) for key in keys]
        return text(variables.expand(next(filter(None, values), None))).strip()

    name, model = _provider_and_model(take("model"), take("custom_llm_provider"))
    provider, base = _PROVIDERS.get(name), take("api_base", "base_url")
    if _WITH_OWN_APIS.fullmatch(name) or not (provider or base):
        raise LeftOut(f"poold knows no OpenAI-compatible address for {shown(name or model)}")
    if provider is None:
        note(f"Its api_base is taken to be OpenAI-compatible, since poold does not know {shown(name or model)}.")
    elif caveat := _CAVEATS.get(name):
        note(caveat)
    prefix, usual, path = provider or _Provider(name.upper())
    key_variable = f"{prefix}_API_KEY"
    if name == "bedrock":
        region = take("aws_region_name") or variables.get("AWS_REGION_NAME") or variables.get("AWS_REGION")
        if not (base := base or take("aws_bedrock_runtime_endpoint")) and not region:
            raise UnsetVariable("AWS_REGION_NAME")
        usual, key_variable = f"https://bedrock-runtime.{region}.amazonaws.com", "AWS_BEARER_TOKEN_BEDROCK"
    if not (base := base or variables.get(f"{prefix}_BASE_URL") or variables.get(f"{prefix}_API_BASE") or usual):
        raise UnsetVariable(f"{prefix}_API_BASE")
    if not model:
        raise LeftOut("it names no model")

    # A server of one's own may need no key, while a variable that poold is told of must be set.
    needs_key = name.startswith(("azure", "databricks")) or (base == usual and base.startswith("https:"))
    fields = _key(params.pop("api_key", None), key_variable if needs_key or variables.get(key_variable) else None)
    headers = {"anthropic-version": "2023-06-01"} if name == "anthropic" else {}
    if name in ("azure", "azure_text"):
        url, headers = _azure_url(base, model, take("api_version") or variables.get("AZURE_API_VERSION")), _AZURE_KEY
    else:
        url, _, query = base.partition("?")
        url = re.sub(r"(/v1/messages|/chat/completions|/api/(chat|generate))?/*$", "", url)
        if name == "azure_ai" and url.endswith(".services.ai.azure.com"):
            path = "/openai/v1"
        url = url.removesuffix(path) + path + ("?" + query if query else "")
    if name == "fireworks_ai" and not model.startswith("accounts/"):
        model = f"accounts/fireworks/models/{model}"
    if organization := take("organization"):
        headers = headers | {"OpenAI-Organization": organization}
    further = table(params.pop("headers", None), "headers") | table(params.pop("extra_headers", None), "extra_headers")
    headers = headers | _headers(further, fields, note)
    return {"engine": "remote", "url": url} | fields | {"headers": headers, "served_name": model}


def _provider_and_model(model: str, provider: str) -> tuple[str, str]:
    prefix, slash, rest = model.partition("/")
    if slash and provider in ("", prefix):
        # These words choose among LiteLLM's ways to call a service.
        ways = {"bedrock": "converse|invoke|openai", "azure": "o_series|gpt5_series|responses", "openai": "responses"}
        return prefix, re.sub(f"^({ways[prefix]})/", "", rest) if prefix in ways else rest
    return provider or next((name for name, pattern in _BY_MODEL.items() if re.match(pattern, model)), ""), model


def _key(given: object, usual_variable: str | None) -> dict[str, Any]:
    if variable := variable_in(given):
        return {"api_key_env": variable}
    if text(given).startswith(("os.environ/", "oidc/")):
        raise LeftOut("its api_key comes from a source that poold cannot read")
    return {"api_key": text(given).strip()} if text(given).strip() else {"api_key_env": usual_variable}


def _azure_url(base: str, deployment: str, version: str) -> str:
    """Azure's dated API has a URL for each deployment, so it cannot serve a wildcard."""
    base, _, query = base.partition("?")
    found = re.fullmatch(r"(.*?)(/openai(/deployments/([^/]+).*|/v1)?)?/*", base, re.DOTALL)
    assert found
    version = version or query.removeprefix("api-version=")
    if version[:1].isdigit() and "*" not in deployment:
        return f"{found[1]}/openai/deployments/{found[4] or quote(deployment, safe='')}?api-version={quote(version)}"
    return f"{found[1]}/openai/v1"


def _headers(given: dict[str, Any], key: dict[str, Any], note: Note) -> dict[str, str]:
    """A model can take one secret from the environment, which a header may add to `key`."""
    headers = {}
    for name, value in given.items():
        scheme, space, last = text(value).strip().rpartition(" ")
        with_key = scheme + space + "{key}"
        if not (variable := variable_in(last)):
            headers[name] = text(value)
        elif not any(key.values()):
            key["api_key_env"], headers[name] = variable, with_key
        elif key.get("api_key_env") == variable:
            headers = {"Authorization": "Bearer {key}"} | headers | {name: with_key}
        else:
            note(f"The header {shown(name)} is not carried over, since it is a second secret. Write it into headers.")
    return headers

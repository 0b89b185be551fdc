"""The flags of `llama-server` that poold sets or reads."""

from collections.abc import Sequence

from poold.engines.flags import LISTENING_ADVICE, count_of, value_of

_ADVICE = {
    "--model -m --model-url -mu --hf-repo -hf -hfr --hf-file -hff --docker-repo -dr": "set model_path",
    "--models-dir --models-preset": "register each model with poold",
    "--alias -a": "set alias",
    "--ctx-size -c": "set max_model_len",
    "--n-gpu-layers --gpu-layers -ngl": "set gpu_layers",
    "--tensor-split -ts --device -dev": "set gpu_id",
    "--sleep-idle-seconds": "set unload_after_s under sleep",
    "--api-key --api-key-file": "set api_keys under [router]",
    "--host --port --reuse-port --api-prefix --ssl-key-file --ssl-cert-file": LISTENING_ADVICE,
    "--webui --ui --path --tools --webui-mcp-proxy --ui-mcp-proxy": "poold relays only the inference routes",
}


RESERVED = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


_DEFAULT_SLOTS = 4


def slots(args: Sequence[str]) -> int:
    """The requests that llama-server runs at once."""
    return _parallel(args) or _DEFAULT_SLOTS


def contexts(args: Sequence[str]) -> int:
    """The number of contexts in the cache. Slots share one, unless `--parallel` divides the cache among them."""
    return 1 if value_of(args, "--kv-unified", "-kvu") is not None else _parallel(args) or 1


def _parallel(args: Sequence[str]) -> int:
    return count_of(args, "--parallel", "-np")

"""The real models that tests use, set up to be quick on a small CPU."""

CHAT = "smollm2"
EMBED = "minilm"
START_TIMEOUT_S = 600
KV_CACHE_BYTES = 200_000_000


def real_spec(model_name, *args, **fields):
    quick = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(KV_CACHE_BYTES)]
    return {"model_name": model_name, "args": [*quick, *args], "env": {"OMP_NUM_THREADS": "1"}, **fields}

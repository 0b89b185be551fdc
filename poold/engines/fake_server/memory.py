"""How vLLM divides its share of a GPU, and what it logs about that."""

from .errors import GpuError
from .options import GIB, Options

BLOCK_GIB = 1 / 1024
USUAL_OVERHEAD_GIB = 0.5


def settle_cache(options: Options, share_gib: float) -> float:
    """Return the GiB that the engine needs. Its first figure for the cache leaves out the CUDA graphs."""
    if (weights := options.fake_weights_gib) is None:
        return (options.kv_cache_memory_bytes or 0) / GIB
    usual = min(USUAL_OVERHEAD_GIB, max(share_gib - weights, 0) / 4)
    graphs, activations = (
        usual if gib is None else gib for gib in (options.fake_graphs_gib, options.fake_activations_gib)
    )
    _log(f"Model loading took {weights:.2f} GiB memory and 0.1 seconds")
    if options.kv_cache_memory_bytes:
        return weights + activations + graphs + options.kv_cache_memory_bytes / GIB
    estimate = share_gib - weights - activations
    _log(f"Available KV cache memory: {estimate:.2f} GiB")
    _check(estimate)
    cache = max(estimate - graphs, 0)
    blocks = int(cache / BLOCK_GIB)
    _log(
        f"Memory after warmup: {cache + activations:.2f} GiB free, 0.0 GiB committed to the KV cache, "
        f"{activations} GiB kept for transient activations ({activations} GiB allocated at peak, "
        f"0.0 GiB of torch reservation growth); {blocks} KV cache blocks ({cache:.2f} GiB) "
        f"fit within the requested {share_gib:.2f} GiB. Torch may reserve up to {share_gib:.2f} GiB."
    )
    _check(cache)
    _log(f"Extended KV cache to {blocks} blocks ({cache:.2f} GiB).")
    return share_gib


def _check(cache_gib: float) -> None:
    if cache_gib <= 0:
        raise GpuError("No available memory for the cache blocks.")


def _log(line: str) -> None:
    print(f"INFO {line}", flush=True)

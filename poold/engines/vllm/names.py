"""The names in vLLM that poold relies on. A test looks each of them up in the official wheel.

That test also covers the names of parsers in `parsers.py`, and the modules in `preload.py`, which cannot import this.
"""

from enum import StrEnum


class Module(StrEnum):
    API_SERVER = "vllm.entrypoints.openai.api_server"
    CLI = "vllm.entrypoints.cli.main"
    TOOL_PARSERS = "vllm.tool_parsers"
    REASONING_PARSERS = "vllm.reasoning"


class Flag(StrEnum):
    MODEL = "--model"
    SERVED_MODEL_NAME = "--served-model-name"
    HOST = "--host"
    PORT = "--port"
    UDS = "--uds"
    API_KEY = "--api-key"
    MIDDLEWARE = "--middleware"
    SSL_CERTFILE = "--ssl-certfile"
    SSL_KEYFILE = "--ssl-keyfile"
    CONFIG = "--config"
    REVISION = "--revision"
    DOWNLOAD_DIR = "--download-dir"
    LOAD_FORMAT = "--load-format"
    TRUST_REMOTE_CODE = "--trust-remote-code"
    SEED = "--seed"
    ENABLE_PROMPT_TOKENS_DETAILS = "--enable-prompt-tokens-details"
    NO_ENABLE_PROMPT_TOKENS_DETAILS = "--no-enable-prompt-tokens-details"
    GPU_MEMORY_UTILIZATION = "--gpu-memory-utilization"
    KV_CACHE_MEMORY_BYTES = "--kv-cache-memory-bytes"
    MAX_MODEL_LEN = "--max-model-len"
    MAX_NUM_SEQS = "--max-num-seqs"
    MAX_NUM_BATCHED_TOKENS = "--max-num-batched-tokens"
    BLOCK_SIZE = "--block-size"
    CPU_OFFLOAD_GB = "--cpu-offload-gb"
    ENABLE_SLEEP_MODE = "--enable-sleep-mode"
    NO_ENABLE_SLEEP_MODE = "--no-enable-sleep-mode"
    TENSOR_PARALLEL_SIZE = "--tensor-parallel-size"
    PIPELINE_PARALLEL_SIZE = "--pipeline-parallel-size"
    DATA_PARALLEL_SIZE = "--data-parallel-size"
    API_SERVER_COUNT = "--api-server-count"
    NNODES = "--nnodes"
    NODE_RANK = "--node-rank"
    MASTER_ADDR = "--master-addr"
    MASTER_PORT = "--master-port"
    HEADLESS = "--headless"
    DISTRIBUTED_EXECUTOR_BACKEND = "--distributed-executor-backend"
    ENABLE_LORA = "--enable-lora"
    LORA_MODULES = "--lora-modules"
    MAX_LORAS = "--max-loras"
    MAX_LORA_RANK = "--max-lora-rank"
    SPECULATIVE_CONFIG = "--speculative-config"
    SPEC_MODEL = "--spec-model"
    HF_OVERRIDES = "--hf-overrides"
    QUANTIZATION = "--quantization"
    DTYPE = "--dtype"
    KV_CACHE_DTYPE = "--kv-cache-dtype"
    MAMBA_SSM_CACHE_DTYPE = "--mamba-ssm-cache-dtype"
    DISABLE_SLIDING_WINDOW = "--disable-sliding-window"
    DISABLE_HYBRID_KV_CACHE_MANAGER = "--disable-hybrid-kv-cache-manager"
    NO_ENABLE_PREFIX_CACHING = "--no-enable-prefix-caching"
    RUNNER = "--runner"
    CONVERT = "--convert"
    CHAT_TEMPLATE = "--chat-template"
    TOOL_CALL_PARSER = "--tool-call-parser"
    TOOL_PARSER_PLUGIN = "--tool-parser-plugin"
    ENABLE_AUTO_TOOL_CHOICE = "--enable-auto-tool-choice"
    REASONING_PARSER = "--reasoning-parser"
    REASONING_PARSER_PLUGIN = "--reasoning-parser-plugin"
    TP = "-tp"
    PP = "-pp"
    DP = "-dp"
    ASC = "-asc"
    SC = "-sc"
    Q = "-q"


OLD_TASK_FLAG, SHORT_CACHE_FLAG = "--task", "--kv-cache-memory"
"""Users write these, although the first is gone, and the second is only an abbreviation."""


class Variable(StrEnum):
    SERVER_DEV_MODE = "VLLM_SERVER_DEV_MODE"
    ENABLE_RESPONSES_API_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
    ALLOW_RUNTIME_LORA_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    NO_USAGE_STATS = "VLLM_NO_USAGE_STATS"
    HOST_IP = "VLLM_HOST_IP"
    CPU_OMP_THREADS_BIND = "VLLM_CPU_OMP_THREADS_BIND"
    USE_RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"
    CACHE_ROOT = "VLLM_CACHE_ROOT"


class Url(StrEnum):
    """A route, with the query that poold sends."""

    VERSION = "/version"
    MODELS = "/v1/models"
    METRICS = "/metrics"
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"
    RERANK = "/v1/rerank"
    CLASSIFY = "/classify"
    TRANSCRIPTIONS = "/v1/audio/transcriptions"
    SLEEP = "/sleep?level={level}"
    SLEEP_KEEPING_REQUESTS = "/sleep?level={level}&mode=keep"
    WAKE_UP = "/wake_up"
    WAKE_WEIGHTS = "/wake_up?tags=weights"
    WAKE_CACHE = "/wake_up?tags=kv_cache"
    IS_SLEEPING = "/is_sleeping"
    PAUSE = "/pause"
    RESUME = "/resume"
    COLLECTIVE_RPC = "/collective_rpc"
    RESET_PREFIX_CACHE = "/reset_prefix_cache"
    RESET_ALL_PREFIXES = "/reset_prefix_cache?reset_running_requests=true"
    LOAD_ADAPTER = "/v1/load_lora_adapter"
    UNLOAD_ADAPTER = "/v1/unload_lora_adapter"

    @property
    def path(self) -> str:
        return self.partition("?")[0]


class WorkerMethod(StrEnum):
    RELOAD_WEIGHTS = "reload_weights"


class Metric(StrEnum):
    PROMPT_TOKENS = "vllm:prompt_tokens_total"
    GENERATION_TOKENS = "vllm:generation_tokens_total"
    RUNNING = "vllm:num_requests_running"
    WAITING = "vllm:num_requests_waiting"
    PREEMPTIONS = "vllm:num_preemptions_total"


_N = r"(-?\d[\d,]{0,20}(?:\.\d+)?)"


class Message(StrEnum):
    """Patterns for lines of vLLM's log. Each group is a number."""

    WEIGHTS = rf"Model loading took {_N} ?Gi?B"
    CACHE_ESTIMATE = rf"Available KV cache memory: {_N} GiB"
    CACHE_ON_CPU = rf"Auto set \({_N}/"
    CACHE_AFTER_WARM_UP = rf"Memory after warmup: .* KV cache blocks \({_N} GiB\)"
    CACHE_SETTLED = rf"Extended KV cache to \d+ blocks \({_N} GiB\)"
    CACHE_TOKENS = rf"KV cache size: {_N} tokens"
    CONTEXT = rf"Maximum concurrency for {_N} tokens"
    CACHE_TOO_SMALL = rf"max seq len \({_N}\), \({_N} GiB KV cache is needed, which is larger than .*?\({_N} GiB\)"
    CONTEXT_EXCEEDS_CACHE = "larger than the available KV cache"
    NO_CACHE = "No available memory for the cache"
    NO_RAM_FOR_CACHE = "less than requested memory for kv"
    NO_CONTEXT_FITS = "Cannot auto-fit"
    TOO_FEW_STATES = rf"exceeds available Mamba cache blocks \({_N}\)"
    TOO_LITTLE_FREE = rf"\({_N}/{_N} GiB\) on startup is less than desired .*\([\d.]+, {_N} GiB\)"
    CONTEXT_TOO_LONG = rf"max_model_len \({_N}\) is greater"
    BAD_REPOSITORY = "Invalid repository ID"
    UNKNOWN_ARCHITECTURE = "are not supported for now"
    LACKS_COHERE_PACKAGE = "parser requires the `cohere_melody` package"
    SEE_ROOT_CAUSE = "See root cause"
    SEE_STACK_TRACE = "See stack trace"
    CORE_DID_NOT_START = "Engine core initialization failed"

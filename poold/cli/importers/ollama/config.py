"""Makes a llama.cpp model of each name in Ollama's store. The weights stay where they are."""

from pathlib import Path
from typing import Any

import msgspec

from poold.cli.importers.draft import ConfigDraft, Note, note_rest, preset
from poold.cli.importers.ollama.store import OWN_REGISTRY, StoredModel, models_in, text_of, ways_in
from poold.weights import gguf

# A request can set these on every API. Where an API has another name for one, that is set too.
_AS_DEFAULTS = {
    "temperature": ("temperature",),
    "top_k": ("top_k",),
    "top_p": ("top_p",),
    "stop": ("stop", "stop_sequences"),
    "num_predict": ("max_tokens", "max_output_tokens"),
}
# llama-server drops these from a request to /v1/messages, so they become its own defaults.
_AS_FLAGS = {
    "seed": "--seed",
    "min_p": "--min-p",
    "typical_p": "--typical",
    "repeat_penalty": "--repeat-penalty",
    "repeat_last_n": "--repeat-last-n",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
    "mirostat": "--mirostat",
    "mirostat_eta": "--mirostat-lr",
    "mirostat_tau": "--mirostat-ent",
    "num_keep": "--keep",
    "num_thread": "--threads",
}
_RANK_POOLING = 4
# llama.cpp has other names for the first of these. Ollama's registry has its own conversions of the second.
_OLLAMAS_OWN = ("gptoss", "mllama", "qwen25vl", "olmo3", "deepseekocr", "glmocr", "glm4moelite", "nemotron_h_omni")
_DOUBTFUL = ("gemma3", "gemma4", "lfm2", "mistral3", "qwen35", "qwen3next", "qwen3vl", "laguna", "nemotron_h", "llama4")
_WAY_OUT = 'In place of its model_path, name a GGUF on Hugging Face: model_name = "ORG/NAME-GGUF:Q4_K_M".'
_KNOWN_LAYERS = ("model", "projector", "adapter", "params", "system", "template", "prompt", "license")
_WHY_NOT = {"messages": "put the examples into system_prompt", "draft": "give --spec-draft-model in args"}


def import_ollama(store: Path) -> ConfigDraft:
    draft = ConfigDraft()
    first_names: dict[str, str] = {}
    weights: list[Path] = []
    for model in models_in(store):
        note = draft.noting(model.name)
        try:
            blobs = model.blobs()
            fields = _fields_of(model, blobs, note)
        except (OSError, ValueError) as error:
            note(f"It is not carried over: {error}.")
            continue
        if not (name := draft.claim(model.name, note)):
            continue
        weights += [path for kind in ("model", "projector", "adapter") for path in blobs.get(kind, ())]
        # Names for the same model share its engines.
        if (first := first_names.setdefault(repr(fields), name)) != name:
            fields = {"aliases": [*draft.tables["models"][first].get("aliases", ()), name]}
        draft.put_model(first, fields, note)
    if commands := ways_in(weights):
        draft.noting()(f"If poold runs as a service, let its user read the weights: {'; '.join(commands)}")
    return draft


def _fields_of(model: StoredModel, blobs: dict[str, list[Path]], note: Note) -> dict[str, Any]:
    if "tensor" in blobs:
        raise ValueError("its weights are no GGUF file. Add it from Hugging Face, with `poold models add ORG/NAME`")
    if "model" not in blobs:
        raise ValueError("it has no weights, as a model in Ollama's cloud has none. Add it as a remote service")
    header = _header_of(model, blobs, note)
    parameters = msgspec.json.decode(text_of(blobs["params"][-1]), type=dict[str, Any]) if "params" in blobs else {}
    fields = {"engine": "llamacpp", "model_path": str(blobs["model"][0]), "min_replicas": 0}
    fields |= _fields_for(parameters, header.get("context_length"), note)
    args = [word for path in blobs.get("projector", [])[:1] for word in ("--mmproj", str(path))]
    args += [word for path in blobs.get("adapter", ()) for word in ("--lora", str(path))]
    if "pooling_type" in header:
        args.append("--reranking" if header["pooling_type"] == _RANK_POOLING else "--embeddings")
    if header.get("normalize_embeddings", header["general.architecture"] == "bert"):
        # Ollama normalises this model's vectors on /api/embeddings too, and stored ones must still match.
        fields["overrides"] = {"embd_normalize": 2}
    args += [
        word for name, flag in _AS_FLAGS.items() if name in parameters for word in (flag, str(parameters.pop(name)))
    ]
    note_rest(parameters | {kind: True for kind in blobs if kind not in _KNOWN_LAYERS}, note, _WHY_NOT)
    return fields | {"args": args, "system_prompt": text_of(blobs["system"][-1]) if "system" in blobs else None}


def _fields_for(parameters: dict[str, Any], trained: int | None, note: Note) -> dict[str, Any]:
    """Takes the parameters that become fields. Ollama reads a negative count as no choice."""
    counts = {name: parameters.pop(name, None) for name in ("num_ctx", "num_gpu", "num_predict")}
    context, layers, limit = (value if isinstance(value, int) and value >= 0 else None for value in counts.values())
    chosen = {name: parameters.pop(name, None) for name in _AS_DEFAULTS} | {"num_predict": limit or None}
    defaults = {each: value for name, value in chosen.items() if value is not None for each in _AS_DEFAULTS[name]}
    return {
        "max_model_len": min(context, trained or context) if context else None,
        "gpu_layers": layers,
        "defaults": preset("defaults", defaults, note),
    }


def _header_of(model: StoredModel, blobs: dict[str, list[Path]], note: Note) -> dict[str, Any]:
    """Notes what will keep llama.cpp from running the file as Ollama does."""
    path = blobs["model"][0]
    for each in (*blobs["model"], *blobs.get("projector", ()), *blobs.get("adapter", ())):
        if not each.exists():
            raise ValueError(f"{each} is missing. Pull the model again")
    try:
        header, _ = gguf.read_model(path)
    except gguf.BadGguf as error:
        raise ValueError(f"{path} {error}") from None
    architecture = header["general.architecture"]
    if architecture in _OLLAMAS_OWN:
        note(f"llama.cpp cannot load it, since only Ollama knows the architecture {architecture!r}. {_WAY_OUT}")
    elif any(key.startswith(("vision.", "audio.")) for key in header):
        note(f"llama.cpp cannot load it, since Ollama has put the model and its projector into one file. {_WAY_OUT}")
    elif model.registry == OWN_REGISTRY and (architecture.startswith(_DOUBTFUL) or "arctic-embed2" in model.name):
        note(f"llama.cpp may not load Ollama's conversion of it. Try it before you switch over. {_WAY_OUT}")
    elif "tokenizer.chat_template" not in header and "pooling_type" not in header:
        note("The file has no chat template, so llama.cpp would assume ChatML. Give --chat-template NAME in args.")
    elif "template" in blobs or "prompt" in blobs:
        note("Ollama's template is not carried over: llama.cpp uses the one in the GGUF file.")
    return header

"""Chooses vLLM's tool and reasoning parsers from a model's chat template. vLLM has no such choice of its own."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from attrs import evolve

from poold.domain.checks import did_you_mean
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import AUTO, NONE, ModelSpec
from poold.engines.errors import WITHOUT, EngineFailure, Retry
from poold.engines.vllm.flags import is_given
from poold.engines.vllm.install import Package
from poold.engines.vllm.model_config import table
from poold.engines.weights.files import ModelFiles
from poold.engines.weights.folder import THINKS

TOOL_FLAG = "--tool-call-parser"
REASONING_FLAG = "--reasoning-parser"
_AUTO_CHOICE_FLAG = "--enable-auto-tool-choice"
# Such a file may name parsers, and a flag of poold's would override them.
_FILE_FLAG = "--config"


class Format(NamedTuple):
    tools: str
    reasoning: str = ""
    """Each holds the names that versions of vLLM have for the parser, the best first."""
    signs: tuple[str, ...] = ()
    """All of these must be in the template."""
    model_type: str = ""


# The first match holds, since a later format's signs can be part of an earlier one.
_FORMATS = (
    Format("openai", model_type="gpt_oss"),
    Format("llama4_pythonic", model_type="llama4"),
    Format("gemma4", "gemma4", ("<|tool_call>",)),
    Format("kimi_k2", "kimi_k2", ("<|tool_calls_section_begin|>",)),
    Format("minimax_m2", "minimax_m2", ("<minimax:tool_call>",)),
    Format("mistral", "mistral", ("[TOOL_CALLS]",)),
    Format("deepseek_v4", "deepseek_v4", ("\uff5cDSML\uff5ctool_calls>",)),
    Format("deepseek_v32", "deepseek_v3", ("\uff5cDSML\uff5cfunction_calls>",)),
    Format("deepseek_v3", "deepseek_r1", ("tool\u2581sep", "```json")),
    Format("deepseek_v31", "deepseek_v3", ("tool\u2581sep",)),
    Format("glm47 glm45", "glm47 glm45", ("<arg_key>", "[gMASK]")),
    Format("seed_oss", "seed_oss", ("<seed:tool_call>",)),
    Format("qwen3_coder", "nemotron_v3 qwen3", ("<function=", "<parameter="), model_type="nemotron"),
    Format("qwen3_coder", "qwen3", ("<function=", "<parameter=")),
    Format("hermes", "qwen3", ("<tool_call>", "arguments")),
    Format("hermes", "qwen3", ("<tool_call>", "tojson")),
    Format("llama3_json", signs=("<|python_tag|>",)),
    Format("llama3_json", signs=("ipython", "<|start_header_id|>")),
)
# These models may ship no template, since vLLM has code that writes their prompts.
_WITHOUT_TEMPLATE = {
    "deepseek_v4": Format("deepseek_v4", "deepseek_v4"),
    "deepseek_v32": Format("deepseek_v32", "deepseek_v3"),
}
_PLAIN_THOUGHTS = "deepseek_r1"
_ALL = (*_FORMATS, *_WITHOUT_TEMPLATE.values(), Format("", _PLAIN_THOUGHTS))
# Every parser that poold can choose, each as its alternative names.
TOOL_PARSERS = tuple(sorted({tuple(each.tools.split()) for each in _ALL if each.tools}))
REASONING_PARSERS = tuple(sorted({tuple(each.reasoning.split()) for each in _ALL if each.reasoning}))


def with_parsers(facts: ModelFacts, spec: ModelSpec, files: ModelFiles, package: Package) -> ModelFacts:
    model_type = str(table(files.configs, "config.json").get("model_type"))
    found = _format_of(files, model_type)
    thinks = bool(THINKS.search(files.template)) or model_type in _WITHOUT_TEMPLATE
    for_thoughts = (found.reasoning or (_PLAIN_THOUGHTS if "<think>" in files.template else "")) if thinks else ""
    tool = _choose(spec, "tool_parser", TOOL_FLAG, found.tools, package.tool_parsers)
    reasoning = _choose(spec, "reasoning_parser", REASONING_FLAG, for_thoughts, package.reasoning_parsers)
    advice = []
    if found.tools and not tool and spec.tool_parser == AUTO and not is_given(spec.args, TOOL_FLAG, _FILE_FLAG):
        advice.append(f"This vLLM has no tool parser {found.tools.split()[0]}, so the model cannot call tools.")
    if for_thoughts and spec.reasoning_parser == NONE and not is_given(spec.args, REASONING_FLAG, _FILE_FLAG):
        advice.append('This model thinks. Set reasoning_parser = "auto" to keep its thoughts out of its answers.')
    return evolve(
        facts,
        thinks=thinks or model_type == "gpt_oss",
        tool_parser=tool,
        reasoning_parser=reasoning,
        needs_tool_parser=bool(files.configs) and not (model_type == "gpt_oss" or files.has_mistral_tokenizer),
        advice=tuple(advice),
    )


def parser_flags(spec: ModelSpec, facts: ModelFacts, remedies: Mapping[str, str]) -> list[str]:
    flags = []
    if tool := _in_use(spec.tool_parser, facts.tool_parser, TOOL_FLAG, spec, remedies):
        flags += [TOOL_FLAG, tool] + ([] if is_given(spec.args, _AUTO_CHOICE_FLAG) else [_AUTO_CHOICE_FLAG])
    if reasoning := _in_use(spec.reasoning_parser, facts.reasoning_parser, REASONING_FLAG, spec, remedies):
        flags += [REASONING_FLAG, reasoning]
    return flags


def parses_tools(spec: ModelSpec, facts: ModelFacts, remedies: Mapping[str, str]) -> bool:
    return not facts.needs_tool_parser or is_given(
        [*spec.args, *parser_flags(spec, facts, remedies)], TOOL_FLAG, _FILE_FLAG
    )


def _in_use(setting: str, chosen: str | None, flag: str, spec: ModelSpec, remedies: Mapping[str, str]) -> str | None:
    if is_given(spec.args, flag) or remedies.get(flag) == WITHOUT:
        return None
    return chosen if setting in (AUTO, NONE) else setting


def _format_of(files: ModelFiles, model_type: str) -> Format:
    for each in _FORMATS:
        if model_type.startswith(each.model_type) and all(sign in files.template for sign in each.signs):
            return each
    if files.has_mistral_tokenizer and not files.template:
        return Format("mistral")
    return _WITHOUT_TEMPLATE.get(model_type, Format(""))


def _choose(spec: ModelSpec, field: str, flag: str, suitable: str, installed: Collection[str]) -> str | None:
    """With no `installed` names, as behind a wrapper, any name is taken on trust."""
    setting: str = getattr(spec, field)
    if setting == NONE or is_given(spec.args, flag):
        return None
    if setting == AUTO and is_given(spec.args, _FILE_FLAG):
        return None
    if setting == AUTO:
        return next((name for name in suitable.split() if name in installed or not installed), None)
    if installed and setting not in installed and not is_given(spec.args, f"--{field.replace('_', '-')}-plugin"):
        raise EngineFailure(f"This vLLM has no {field} {setting!r}.{did_you_mean(setting, installed)}", Retry.NEVER)
    return setting

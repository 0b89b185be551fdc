"""Chooses vLLM's tool and reasoning parsers from a model's chat template. vLLM has no such choice of its own."""

import re
from collections.abc import Collection, Mapping
from itertools import islice
from typing import NamedTuple

from attrs import evolve

from poold.domain.checks import did_you_mean
from poold.domain.failures import WITHOUT, EngineFailure, Retry
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import AUTO, NONE, Spec
from poold.engines.flags import is_given
from poold.engines.vllm.install import Package
from poold.engines.vllm.names import Flag
from poold.engines.vllm.sizing.model_config import table
from poold.weights.files import ModelFiles
from poold.weights.folder import THINKS


class Format(NamedTuple):
    tools: str
    reasoning: str = ""
    """Each holds the names that versions of vLLM have for the parser, the best first."""
    signs: tuple[str, ...] = ()
    """All of these must be in the template."""
    model_type: str = ""
    """How the model's type must begin."""
    always_thinks: bool = False
    """Its template, if it has one, does not show that."""


_XML = ("<tool_call>", "<function=", "<parameter=")
_PAIRS = ("<tool_call>", "<arg_key>", "<arg_value>")
# A single JSON object with a name and arguments, right after the tag.
_JSON = ('<tool_call>{"name"', '"arguments"')
_DSML = "\uff5cDSML\uff5c"

# The first match holds, since a later format's signs can be part of an earlier one.
_FORMATS = (
    # These types have one format, which their templates may not show. vLLM has code that writes some of their prompts.
    Format("openai", model_type="gpt_oss", always_thinks=True),
    Format("llama4_pythonic", model_type="llama4"),
    Format("deepseek_v41", "deepseek_v41", model_type="deepseek_v41", always_thinks=True),
    Format("deepseek_v4", "deepseek_v4", model_type="deepseek_v4", always_thinks=True),
    Format("deepseek_v32", "deepseek_v3", model_type="deepseek_v32", always_thinks=True),
    Format("kimi_k3", "kimi_k3", model_type="kimi_k3", always_thinks=True),
    Format("qwen4 qwen3_coder", "qwen4 qwen3", model_type="qwen4_moe", always_thinks=True),
    Format("hy_v4", "hy_v4", model_type="hy_v4", always_thinks=True),
    Format("hy_v3", "hy_v3", model_type="hy_v3", always_thinks=True),
    Format("inkling", "inkling", model_type="inkling", always_thinks=True),
    Format("ergo", "ergo", model_type="ergo", always_thinks=True),
    Format("beam", "beam", model_type="beam", always_thinks=True),
    # Markers that one family alone has.
    Format("gemma4", "gemma4", ("<|tool_call>",)),
    Format("functiongemma", signs=("<start_function_call>",)),
    Format("kimi_k2", "kimi_k2", ("<|tool_calls_section_begin|>",)),
    Format("minimax_m3", "minimax_m3", ("]<]minimax[>[",)),
    Format("minimax_m2", "minimax_m2", ("<minimax:tool_call>",)),
    Format("mistral", "mistral", ("[TOOL_CALLS]",)),
    Format("deepseek_v41", "deepseek_v41", (_DSML, " calls>")),
    Format("deepseek_v4", "deepseek_v4", (_DSML, "tool_calls>")),
    Format("deepseek_v32", "deepseek_v3", (_DSML, "function_calls>")),
    Format("deepseek_v3", "deepseek_r1", ("tool\u2581sep", "```json")),
    Format("deepseek_v31", "deepseek_v3", ("tool\u2581sep",)),
    Format("seed_oss", "seed_oss", ("<seed:tool_call>",)),
    Format("zaya", "zaya", ("<zyphra_tool_call>",)),
    Format("longcat", signs=("<longcat_tool_call>", '{"name"')),
    Format("dots", signs=("<dots_function_call>",)),
    Format("k2_horizon", "k2_horizon", ("<ifm|tool_call",)),
    Format("plamo3", "plamo3", ("<|plamo:begin_tool_request",)),
    Format("muse_glimmer", "muse_glimmer", ("<atem:invoke",), "muse_glimmer", always_thinks=True),
    Format("muse", "muse", ("<atem:invoke",), always_thinks=True),
    Format("step3", "step3", ("<steptml:invoke",)),
    Format("apertus", signs=("<|tools_prefix|>",)),
    Format("cohere_command4", "cohere_command4", ("<|START_ACTION|>", "<|START_TEXT|>")),
    Format("cohere_command3", "cohere_command3", ("<|START_ACTION|>", "<|START_RESPONSE|>")),
    Format("internlm", signs=("<|action_start|>", "<|plugin|>")),
    Format("gigachat3", signs=("<|role_sep|>", "function call")),
    Format("gigachat3", signs=("<|message_sep|>", "<|function_call|>")),
    Format("minicpm5", signs=("<function name=", "<param name=")),
    Format("olmo3", "olmo3", ("<function_calls>",), "olmo"),
    Format("hunyuan_a13b", "hunyuan_a13b", ("<tool_calls>",), "hunyuan"),
    # Families that share <tool_call>, and differ in what follows it.
    Format("glm47 glm45", "glm47 glm45", ("<arg_key>", "[gMASK]")),
    Format("poolside_v1", "poolside_v1", _PAIRS, "laguna"),
    Format("ling3", "ling3", _PAIRS, "bailing"),
    Format("glm47 glm45", signs=_PAIRS),
    Format("qwen3_coder", "nemotron_v3 qwen3", _XML, "nemotron"),
    Format("granite_toolcall_parser qwen3_coder", "granite_thinking_parser qwen3", _XML, "granite"),
    Format("mimo qwen3_coder", "mimo qwen3", _XML, "mimo"),
    Format("step5 qwen3_coder", "step5 deepseek_r1", _XML, "step5"),
    Format("step3p5 qwen3_coder", "step3p5 qwen3", _XML, "step3p"),
    Format("qwen3_coder", "qwen3", _XML),
    Format("granite4 hermes", "qwen3", _JSON, "granite"),
    Format("ernie45", "ernie45", _JSON, "ernie4_5"),
    Format("ripple", "ripple", ("<tool_call>",), "ricursive"),
    Format("hermes", "qwen3", _JSON),
    # These templates list the tools, but may not show a call.
    Format("granite", signs=("<|start_of_role|>", "<|tool_call|>")),
    Format("granite", signs=("<|start_of_role|>tools",)),
    Format("lfm2", signs=("List of tools",), model_type="lfm2"),
    Format("lfm2", signs=("<|tool_call_start|>[",)),
    # Functionary has Llama's markers around calls of its own.
    Format("", signs=("<function=",)),
    Format("llama3_json", signs=("<|python_tag|>",)),
    Format("llama3_json", signs=("ipython", "<|start_header_id|>", '"parameters"')),
)
_PLAIN_THOUGHTS = "deepseek_r1"
# Every parser that poold can choose, each as its alternative names.
TOOL_PARSERS = tuple(sorted({tuple(each.tools.split()) for each in _FORMATS if each.tools}))
REASONING_PARSERS = tuple(sorted({tuple((each.reasoning or _PLAIN_THOUGHTS).split()) for each in _FORMATS}))

# A template may print one marker in several pieces, with line breaks and statements between them.
_SEAM = re.compile(r"""(?:\s|\\n|['"]\s*[+~]\s*['"]|['"]\s*-?}}|\{\{-?\s*['"]|\{%[^{}]{0,200}%})+""")
_OPENING = re.compile(r"<tool_call>|<\|tool_call_start\|>")
_CALLS_TOOLS = re.compile(r"tool_call|function_call|\btools\b", re.IGNORECASE)


def with_parsers(facts: ModelFacts, spec: Spec, files: ModelFiles, package: Package) -> ModelFacts:
    model_type = str(table(files.configs, "config.json").get("model_type"))
    found = _format_of(files, model_type)
    thinks = bool(THINKS.search(files.template)) or found.always_thinks
    for_thoughts = (found.reasoning or (_PLAIN_THOUGHTS if "<think>" in files.template else "")) if thinks else ""
    tool = _choose(spec, "tool_parser", Flag.TOOL_CALL_PARSER, found.tools, package.tool_parsers)
    reasoning = _choose(spec, "reasoning_parser", Flag.REASONING_PARSER, for_thoughts, package.reasoning_parsers)
    advice = []
    if not tool and spec.tool_parser == AUTO and not is_given(spec.args, Flag.TOOL_CALL_PARSER, Flag.CONFIG):
        if found.tools:
            advice.append(f"This vLLM has no tool parser {found.tools.split()[0]}, so the model cannot call tools.")
        elif _CALLS_TOOLS.search(files.template):
            advice.append(
                "This model writes tool calls in a format that poold does not know. "
                "To let it call tools, set tool_parser to the parser that its model card names."
            )
    if for_thoughts and spec.reasoning_parser == NONE and not is_given(spec.args, Flag.REASONING_PARSER, Flag.CONFIG):
        advice.append('This model thinks. Set reasoning_parser = "auto" to keep its thoughts out of its answers.')
    return evolve(
        facts,
        thinks=thinks,
        tool_parser=tool,
        reasoning_parser=reasoning,
        needs_tool_parser=bool(files.configs) and not (model_type == "gpt_oss" or files.has_mistral_tokenizer),
        advice=tuple(advice),
    )


def parser_flags(spec: Spec, facts: ModelFacts, remedies: Mapping[str, str]) -> list[str]:
    flags = []
    if tool := _in_use(spec.tool_parser, facts.tool_parser, Flag.TOOL_CALL_PARSER, spec, remedies):
        flags += [Flag.TOOL_CALL_PARSER, tool] + (
            [] if is_given(spec.args, Flag.ENABLE_AUTO_TOOL_CHOICE) else [Flag.ENABLE_AUTO_TOOL_CHOICE]
        )
    if reasoning := _in_use(spec.reasoning_parser, facts.reasoning_parser, Flag.REASONING_PARSER, spec, remedies):
        flags += [Flag.REASONING_PARSER, reasoning]
    return flags


def parses_tools(spec: Spec, facts: ModelFacts, remedies: Mapping[str, str]) -> bool:
    return not facts.needs_tool_parser or is_given(
        [*spec.args, *parser_flags(spec, facts, remedies)], Flag.TOOL_CALL_PARSER, Flag.CONFIG
    )


def _in_use(setting: str, chosen: str | None, flag: str, spec: Spec, remedies: Mapping[str, str]) -> str | None:
    if is_given(spec.args, flag) or remedies.get(flag) == WITHOUT:
        return None
    return chosen if setting in (AUTO, NONE) else setting


def _format_of(files: ModelFiles, model_type: str) -> Format:
    template = files.template.replace('\\"', '"')
    starts = islice(_OPENING.finditer(template), 100)
    template += "".join(each[0] + _SEAM.sub("", template[each.end() : each.end() + 600]) for each in starts)
    for each in _FORMATS:
        if model_type.startswith(each.model_type) and all(sign in template for sign in each.signs):
            return each
    return Format("mistral" if files.has_mistral_tokenizer and not files.template else "")


def _choose(spec: Spec, field: str, flag: str, suitable: str, installed: Collection[str]) -> str | None:
    """With no `installed` names, as behind a wrapper, any name is taken on trust."""
    setting: str = getattr(spec, field)
    if setting == NONE or is_given(spec.args, flag):
        return None
    # Such a file may name parsers, and a flag of poold's would override them.
    if setting == AUTO and is_given(spec.args, Flag.CONFIG):
        return None
    if setting == AUTO:
        return next((name for name in suitable.split() if name in installed or not installed), None)
    plugin = Flag.TOOL_PARSER_PLUGIN if flag == Flag.TOOL_CALL_PARSER else Flag.REASONING_PARSER_PLUGIN
    if installed and setting not in installed and not is_given(spec.args, plugin):
        raise EngineFailure(f"This vLLM has no {field} {setting!r}.{did_you_mean(setting, installed)}", Retry.NEVER)
    return setting

"""The choice of parsers. The templates are cut down to the markers of each family."""

import pytest

from poold.domain.failures import EngineFailure
from poold.domain.models.facts import ModelFacts
from poold.engines.vllm.install import Package
from poold.engines.vllm.log import diagnose
from poold.engines.vllm.parsers import parser_flags, with_parsers
from poold.weights.files import ModelFiles
from tests.sizing.test_fitting import spec_of

QWEN_3 = '<think></think><tool_call>{"name": ..., "arguments": ...}</tool_call>'
PAIRS = "<think><tool_call>name<arg_key>{{ arguments | tojson }}<arg_value>"
XML = "<think><tool_call><function=f><parameter=p>{{ arguments }}"
FAMILIES = [
    ("gpt_oss", "<|channel|>", "openai", None),
    ("gemma4", "<|channel><|tool_call>", "gemma4", "gemma4"),
    ("kimi_k2", "<|tool_calls_section_begin|>", "kimi_k2", None),
    ("minimax_m2", "<think><minimax:tool_call><parameter name=", "minimax_m2", "minimax_m2"),
    ("mistral", "[TOOL_CALLS]", "mistral", None),
    ("mistral3", "[THINK][TOOL_CALLS]", "mistral", "mistral"),
    ("deepseek_v4", "", "deepseek_v4", "deepseek_v4"),
    ("other", "<think><\uff5cDSML\uff5cfunction_calls>", "deepseek_v32", "deepseek_v3"),
    ("deepseek_v3", "<think><\uff5ctool\u2581sep\uff5c>```json", "deepseek_v3", "deepseek_r1"),
    ("deepseek_v3", "<think><\uff5ctool\u2581sep\uff5c>", "deepseek_v31", "deepseek_v3"),
    ("glm4_moe", "[gMASK]<think><tool_call><arg_key>{{ arguments }}", "glm47", "glm47"),
    ("qwen3_5", XML, "qwen3_coder", "qwen3"),
    ("nemotron_h", XML, "qwen3_coder", "nemotron_v3"),
    ("qwen3", QWEN_3, "hermes", "qwen3"),
    ("llama", "<|python_tag|>", "llama3_json", None),
    ("llama4", "<|python_start|>", "llama4_pythonic", None),
    ("llama", "<|im_start|>", None, None),
    ("laguna", PAIRS, "poolside_v1", "poolside_v1"),
    ("bailing_hybrid", PAIRS, "ling3", "ling3"),
    ("other", PAIRS, "glm47", "deepseek_r1"),
    ("granite", "<|start_of_role|>available_tools<|tool_call|>", "granite", None),
    ("granite", "<|start_of_role|>tools<|end_of_role|>", "granite", None),
    ("granitemoehybrid", r"<|start_of_role|><tool_call>\n{\"name\": f, \"arguments\": a}", "granite4", None),
    ("lfm2_moe", "List of tools: [{{ tool | tojson }}", "lfm2", None),
    ("lfm3", '{{- "<|tool_call_start|>" + "[" }}', "lfm2", None),
    ("cohere2", "<|START_THINKING|><|START_ACTION|><|START_RESPONSE|>", "cohere_command3", "cohere_command3"),
    ("cohere2_moe", "<|START_THINKING|><|START_ACTION|><|START_TEXT|>", "cohere_command4", "cohere_command4"),
    ("apertus", "<|tools_prefix|>", "apertus", None),
    ("deepseek_v41", "", "deepseek_v41", "deepseek_v41"),
    ("other", "set t = '\uff5cDSML\uff5c' <think> '<' + t + ' calls>' tool_calls", "deepseek_v41", "deepseek_v41"),
    ("kimi_k3", "", "kimi_k3", "kimi_k3"),
    ("minimax_m3_vl", "<mm:think>]<]minimax[>[<tool_call>{{ arguments | tojson }}", "minimax_m3", "minimax_m3"),
    ("mimo_v2_flash", XML, "mimo", "mimo"),
    ("mimo", QWEN_3, "hermes", "qwen3"),
    ("step3p5", XML, "step3p5", "step3p5"),
    ("llama", """{{- '<tool_call>\n' }} {%- set a = b %} {{- '{' }} {{- '"name": ' }} "arguments":""", "hermes", None),
    ("qwen2", '<tool_call>\r\n{ "name": f, "arguments": a }', "hermes", None),
]
ADDED_IN_0_36 = [
    ("qwen4_moe", "", "qwen4", "qwen4"),
    ("step5", XML, "step5", "step5"),
    ("granite", XML, "granite_toolcall_parser", "granite_thinking_parser"),
    ("zaya", "<think><zyphra_tool_call><function=f><parameter=p>", "zaya", "zaya"),
    ("ricursive", QWEN_3, "ripple", "ripple"),
]


def chosen(template, model_type="qwen3", package=None, **fields):
    files = ModelFiles(1, {"config.json": {"model_type": model_type}}, template=template)
    return with_parsers(ModelFacts(), spec_of(**fields), files, package or Package())


@pytest.mark.parametrize(("model_type", "template", "tools", "reasoning"), FAMILIES + ADDED_IN_0_36)
def test_the_template_chooses(model_type, template, tools, reasoning):
    facts = chosen(template, model_type, reasoning_parser="auto")
    assert (facts.tool_parser, facts.reasoning_parser, facts.advice) == (tools, reasoning, ())


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({}, "--tool-call-parser hermes --enable-auto-tool-choice"),
        ({"tool_parser": "none", "reasoning_parser": "auto"}, "--reasoning-parser qwen3"),
        ({"tool_parser": "xlam", "args": ["--enable-auto-tool-choice"]}, "--tool-call-parser xlam"),
        ({"tool_parser": "xlam", "args": ["--tool_call_parser=mistral"]}, ""),
        ({"args": ["--config", "/etc/vllm.yaml"]}, ""),
    ],
)
def test_a_field_overrides_the_choice_and_a_flag_overrides_both(fields, flags):
    assert parser_flags(spec_of(**fields), chosen(QWEN_3, **fields), {}) == flags.split()


def test_names_are_checked_against_the_installed_vllm():
    older = Package(tool_parsers=("glm45", "mistral"))
    assert chosen("[gMASK]<arg_key>", package=older).tool_parser == "glm45"
    lacking = chosen(QWEN_3, package=older)
    assert lacking.tool_parser is None and "no tool parser hermes" in lacking.advice[0]
    with pytest.raises(EngineFailure, match="Did you mean 'mistral'"):
        chosen("", package=older, tool_parser="mistrall")


@pytest.mark.parametrize(
    "template",
    [
        "<tool_call>{{ name }}({{ arguments | tojson }})</tool_call>",
        '<tool_call>[{"name": f, "arguments": a}]</tool_call>',
        '<tool_call>{"name": f, "parameters": {{ call.arguments | tojson }}}</tool_call>',
        '<tool_call><invoke name="f">{{ arguments }}</invoke></tool_call>',
        '<tool_calls>{"name": f, "arguments": a}</tool_calls>',
        "{{ tools }}<other_call><function=f><parameter=p>",
        "{{ tools }}<|start_header_id|>ipython<|python_tag|><function=f>{}</function>",
    ],
)
def test_an_unknown_format_gets_advice_and_no_parser(template):
    facts = chosen(template, "other")
    assert facts.tool_parser is None and "set tool_parser" in facts.advice[0]
    assert chosen(template, "other", tool_parser="none").advice == ()


def test_an_older_vllm_gets_a_parser_of_the_same_format_or_none():
    older = Package(tool_parsers=("hermes", "qwen3_coder"))
    assert chosen(XML, "step5", older).tool_parser == "qwen3_coder"
    assert chosen(PAIRS, "laguna", older).tool_parser is None


def test_a_cohere_model_starts_without_its_parser_where_that_lacks_its_package():
    failure = diagnose("ImportError: The Cohere Command parser requires the `cohere_melody` package. Install it with:")
    facts = chosen("<|START_ACTION|><|START_TEXT|>", "cohere2")
    assert parser_flags(spec_of(), facts, {}) and not parser_flags(spec_of(), facts, dict([failure.remedy]))

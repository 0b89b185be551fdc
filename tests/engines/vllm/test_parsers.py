"""The choice of parsers. The templates are cut down to the markers of each family."""

import pytest

from poold.domain.models.facts import ModelFacts
from poold.engines.errors import EngineFailure
from poold.engines.vllm.install import Package
from poold.engines.vllm.parsers import parser_flags, with_parsers
from poold.engines.weights.files import ModelFiles
from tests.domain.models.test_fitting import spec_of

QWEN_3 = '<think></think><tool_call>{"name": ..., "arguments": ...}</tool_call>'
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
]


def chosen(template, model_type="qwen3", package=None, **fields):
    files = ModelFiles(1, {"config.json": {"model_type": model_type}}, template=template)
    return with_parsers(ModelFacts(), spec_of(**fields), files, package or Package())


@pytest.mark.parametrize(("model_type", "template", "tools", "reasoning"), FAMILIES)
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
    lacking = chosen("<tool_call>arguments", package=older)
    assert lacking.tool_parser is None and "no tool parser hermes" in lacking.advice[0]
    with pytest.raises(EngineFailure, match="Did you mean 'mistral'"):
        chosen("", package=older, tool_parser="mistrall")

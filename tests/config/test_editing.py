import re
import tomllib

import pytest

from poold.config.editing import with_setting

EXAMPLES = '# [router]\n# host = "0.0.0.0"\n\n# [models.qwen]\n# model_name = "Qwen/Qwen3-0.6B"\n'


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[node]",
        EXAMPLES,
        f'[node]\n# A remark.\nstate_dir = "/var/lib/poold"\n\n{EXAMPLES}',
        f'  [ "node" ]  # A remark.\n{EXAMPLES}[cluster]\nmanagers = [\n  "old",\n]\n',
        f'[node]\nid = "old"  # A remark.\n{EXAMPLES}',
        f"node.insecure = true\ncluster = {{}}\n{EXAMPLES}",
        f'[models.m]\nsystem_prompt = """\n[node]\n"""\n[node]\n{EXAMPLES}',
    ],
)
def test_a_key_stays_in_its_table_when_the_examples_are_uncommented(text):
    def uncommented(text):
        return tomllib.loads(re.sub(r"^# (?=\[|\w+ =)", "", text, flags=re.MULTILINE))

    edited = with_setting(with_setting(text, "node", "id", "gpu-2"), "cluster", "managers", ["https://a:9000"])
    before = uncommented(text)
    assert uncommented(edited) == before | {
        "node": before.get("node", {}) | {"id": "gpu-2"},
        "cluster": {"managers": ["https://a:9000"]},
    }
    assert re.findall("#.*", edited) == re.findall("#.*", text)

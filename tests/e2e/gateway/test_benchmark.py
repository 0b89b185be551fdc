"""The affinity benchmark, on a small trace of its own."""

import json
import random

import pytest

from benchmarks import affinity


@pytest.mark.slow
def test_affinity_beats_round_robin_where_no_one_cache_holds_every_conversation(tmp_path):
    trace, output = tmp_path / "trace.jsonl", tmp_path / "affinity.json"
    users, lines, draw = range(1, 25), [], random.Random(0)
    for turn in range(6):
        for user in draw.sample(users, len(users)):
            blocks = [0, *range(100 * user, 100 * user + 6 + turn)]
            lines.append(json.dumps({"hash_ids": blocks, "output_length": 1}))
    trace.write_text("\n".join(lines))

    options = ["--vllm-router=", "--cache-blocks=100", "--concurrency=4", "--runs=1", f"--output={output}"]
    assert affinity.main([str(trace), *options]) == 0
    assert json.loads(output.read_text())["results"]["poold"]["hit_rate"] > 0.6

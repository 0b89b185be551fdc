"""Every name that poold relies on is in the official wheel, also those that only a GPU would reach."""

import ast
import os
import re
import shutil
from urllib.parse import parse_qsl, urlsplit

import pytest

from poold.engines.vllm import preload
from poold.engines.vllm.install import parsers_in
from poold.engines.vllm.names import Flag, Message, Metric, Module, Url, Variable, WorkerMethod
from poold.engines.vllm.parsers import REASONING_PARSERS, TOOL_PARSERS
from tests.official.wheel import Wheel, installed
from tests.support.pool import ROOT

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("wheel")]

RELAYED = """
    /health /v1/responses /v1/messages /v1/messages/count_tokens /v2/embed /pooling /score /v1/score /rerank /v2/rerank
    /tokenize /detokenize /v1/audio/translations
"""


def lacking(wheel):
    """What poold relies on and the wheel lacks, each as its kind and its name."""
    for name in (*Module, *preload.MODULES):
        if not wheel.file_of(name):
            yield f"module {name}"
    for module, member in preload.MEMBERS:
        if module.startswith("vllm.") and member not in wheel.functions(wheel.file_of(module) or "none"):
            yield f"member {module}.{member}"
    yield from (f"method {name}" for name in WorkerMethod if name not in wheel.functions("v1/worker/gpu_worker.py"))
    # argparse derives --no-x from --x.
    yield from (f"flag {name}" for name in Flag if name.replace("--no-", "--") not in wheel.flags)
    yield from (f"variable {name}" for name in (*Variable, *preload.VARIABLES) if name not in wheel.variables)
    for url in map(urlsplit, (*Url, *RELAYED.split())):
        if url.path not in wheel.routes:
            yield f"route {url.path}"
        else:
            names, handler = dict(parse_qsl(url.query)), wheel.routes[url.path]
            yield from (f"parameter {each}" for each in names if not re.search(rf"\b{each}[:']", handler))
    charted = re.findall(r"vllm:\w+", (ROOT / "monitoring/grafana.json").read_text())
    yield from (f"metric {name}" for name in (*Metric, *charted) if name.removesuffix("_total") not in wheel.metrics)
    for registry, chosen in ((Module.TOOL_PARSERS, TOOL_PARSERS), (Module.REASONING_PARSERS, REASONING_PARSERS)):
        present = set(parsers_in(wheel.package, registry))
        yield from (f"parser {names[0]}" for names in chosen if present.isdisjoint(names))
    yield from (f"message {each.name}" for each in Message if not wheel.template(each))


def test_the_wheel_has_every_name():
    missing = sorted(set(lacking(installed())))
    assert not missing, "This vLLM lacks:\n" + "\n".join(missing)


@pytest.mark.parametrize(
    ("file", "name", "lost"),
    [
        ("v1/worker/gpu/model_runner.py", None, "module vllm.v1.worker.gpu.model_runner"),
        ("utils/system_utils.py", "_maybe_force_spawn", "member vllm.utils.system_utils._maybe_force_spawn"),
        ("v1/worker/gpu_worker.py", "reload_weights", "method reload_weights"),
        ("engine/arg_utils.py", "--kv-cache-memory-bytes", "flag --kv-cache-memory-bytes"),
        ("entrypoints/common/cli_args.py", "uds", "flag --uds"),
        ("envs.py", "VLLM_SERVER_DEV_MODE", "variable VLLM_SERVER_DEV_MODE"),
        ("entrypoints/serve/dev/sleep/api_router.py", "/wake_up", "route /wake_up"),
        ("entrypoints/serve/dev/sleep/api_router.py", "mode", "parameter mode"),
        ("v1/metrics/loggers.py", "vllm:num_preemptions", "metric vllm:num_preemptions_total"),
        ("tool_parsers/__init__.py", "hermes", "parser hermes"),
        ("v1/worker/extensible_kv_cache.py", "Extended KV cache", "message CACHE_SETTLED"),
    ],
)
def test_a_name_that_changes_in_a_copy_is_missed(tmp_path, file, name, lost):
    original = installed()
    skipped = shutil.ignore_patterns("__pycache__", "third_party", "layers", "kernels")
    copy = shutil.copytree(original.package, tmp_path / "vllm", copy_function=os.symlink, ignore=skipped)
    (copy / file).unlink()
    if name:
        (copy / file).write_text(re.sub(rf"(?<!\w){name}(?!\w)", f"{name}_2", original.text(file)))
    assert lost in set(lacking(Wheel(copy))) - set(lacking(original))


def test_the_code_takes_its_names_from_the_table():
    is_name = re.compile(r"--[a-z][a-z-]+|VLLM_[A-Z_]+|vllm[:.][\w.]+|/[a-z]\w+(/\w+)*(\?.*)?").fullmatch
    strays = [
        f"{path.name}: {node.value}"
        for path in (ROOT / "poold/engines/vllm").rglob("*.py")
        if path.name not in ("names.py", "preload.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and is_name(str(node.value))
    ]
    assert strays == []


def test_every_parser_of_the_wheel_is_taken():
    wheel = installed()
    keys = [each.keys for each in wheel.nodes("tool_parsers/__init__.py", ast.Dict)]
    assert set(parsers_in(wheel.package, Module.TOOL_PARSERS)) == {each.value for each in max(keys, key=len)}

"""Reads the source of vLLM's official wheel, without importing it."""

import ast
import os
import re
from functools import cache, cached_property
from pathlib import Path

from poold.engines.vllm.names import Message
from tests.support.programs import official_vllm_python

# Where each message is written. The same words elsewhere, as in another platform's worker, would not reach poold.
WRITTEN_IN = {
    "v1/worker/gpu/model_runner.py": [Message.WEIGHTS],
    "v1/worker/gpu_worker.py": [Message.CACHE_ESTIMATE],
    "v1/worker/cpu_worker.py": [Message.CACHE_ON_CPU, Message.NO_RAM_FOR_CACHE],
    "v1/worker/extensible_kv_cache.py": [Message.CACHE_AFTER_WARM_UP, Message.CACHE_SETTLED],
    "v1/worker/utils.py": [Message.TOO_LITTLE_FREE],
    "v1/core/kv_cache_utils.py": [Message.CACHE_TOKENS, Message.CONTEXT],
    "v1/core/kv_cache_planning.py": [
        Message.CACHE_TOO_SMALL,
        Message.CONTEXT_EXCEEDS_CACHE,
        Message.NO_CACHE,
        Message.NO_CONTEXT_FITS,
    ],
    "v1/engine/utils.py": [Message.SEE_ROOT_CAUSE, Message.CORE_DID_NOT_START],
    "v1/engine/exceptions.py": [Message.SEE_STACK_TRACE],
    "config/compilation.py": [Message.TOO_FEW_STATES],
    "config/model.py": [Message.CONTEXT_TOO_LONG],
    "transformers_utils/config.py": [Message.BAD_REPOSITORY],
    "model_executor/models/registry.py": [Message.UNKNOWN_ARCHITECTURE],
    "parser/cohere_command.py": [Message.LACKS_COHERE_PACKAGE],
}
FILE_OF = {message: file for file, messages in WRITTEN_IN.items() for message in messages}
PLACEHOLDER = re.compile(r"%[\d.]*[sdf]")


@cache
def installed():
    """VLLM_SOURCE names the `vllm` folder of another unpacked wheel."""
    given = os.environ.get("VLLM_SOURCE")
    return Wheel(Path(given or next(Path(official_vllm_python()).parents[1].glob("lib/*/site-packages/vllm"))))


@cache
def _parse(text):
    return list(ast.walk(ast.parse(text)))


class Wheel:
    def __init__(self, package):
        self.package = package

    def text(self, file):
        return path.read_text() if (path := self.package / file).exists() else ""

    def nodes(self, file, *kinds):
        return [node for node in _parse(self.text(file)) if isinstance(node, kinds)]

    def file_of(self, module):
        stem = module.partition(".")[2].replace(".", "/")
        return next((each for each in (f"{stem}.py", f"{stem}/__init__.py") if (self.package / each).exists()), None)

    def functions(self, file):
        return {node.name for node in self.nodes(file, ast.FunctionDef, ast.AsyncFunctionDef)}

    @cached_property
    def flags(self):
        """The engine's flags are added one by one, and the server's are the fields of its classes."""
        server = "entrypoints/common/cli_args.py"
        calls = [each for file in ("engine/arg_utils.py", server) for each in self.nodes(file, ast.Call)]
        added = [word for call in calls if getattr(call.func, "attr", "") == "add_argument" for word in call.args]
        fields = [each for owner in self.nodes(server, ast.ClassDef) for each in owner.body]
        return {getattr(word, "value", None) for word in added} | {
            "--" + each.target.id.replace("_", "-") for each in fields if isinstance(each, ast.AnnAssign)
        }

    @cached_property
    def variables(self):
        return {getattr(key, "value", None) for table in self.nodes("envs.py", ast.Dict) for key in table.keys}

    @cached_property
    def metrics(self):
        given = self.nodes("v1/metrics/loggers.py", ast.keyword)
        return {getattr(each.value, "value", None) for each in given if each.arg == "name"}

    @cached_property
    def routes(self):
        """By path, the source of the route's handler."""
        found = {}
        for path in (self.package / "entrypoints").rglob("*.py"):
            file = path.relative_to(self.package)
            found |= dict.fromkeys(re.findall(r'Mount\("(/\w+)"', text := self.text(file)), "")
            for handler in self.nodes(file, ast.FunctionDef, ast.AsyncFunctionDef) if "@router." in text else ():
                for each in map(ast.unparse, handler.decorator_list):
                    if route := re.match(r"router\.\w+\('(/[^']*)'", each):
                        found[route[1]] = ast.unparse(handler)
        return found

    def template(self, message):
        """The format string that the message comes from, with %s for each value, or None."""
        for node in self.nodes(FILE_OF[message], ast.JoinedStr, ast.Constant):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(each.value) if isinstance(each, ast.Constant) else "%s" for each in parts)
            if re.search(message, PLACEHOLDER.sub("7", text)):
                return PLACEHOLDER.sub("%s", text)
        return None

    def line(self, message, *values):
        """A line as vLLM writes it. Values that are not given are empty."""
        template = self.template(message)
        return template % (*values, *[""] * (template.count("%s") - len(values))) + "\n"

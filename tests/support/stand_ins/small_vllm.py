"""A Python whose vLLM has the modules that a standby imports, and serves as the fake engine."""

import subprocess
import sys
import sysconfig

from poold.engines.vllm.preload import MODULES
from tests.support.pool import ROOT

SERVER = """
import os, runpy, sys
if __name__ == "__main__":
    import vllm
    forked = vllm.IMPORTED_BY != os.getpid()
    os.environ.update(FAKE_FORKED=str(forked), FAKE_VERSION=vllm.VERSION, FAKE_LEVEL=str(vllm.LEVEL))
    if forked and os.environ.get("FAKE_FORK_BREAKS"):
        sys.exit("RuntimeError: Cannot re-initialize CUDA in forked subprocess")
    runpy.run_module("poold.engines.fake_server", run_name="__main__")
"""
PACKAGE = """
import os
IMPORTED_BY, LEVEL, VERSION = os.getpid(), os.environ.get("VLLM_LOGGING_LEVEL"), "{version}"
"""
FILES = {
    "vllm/entrypoints/openai/api_server.py": SERVER,
    "vllm/utils/system_utils.py": "def _maybe_force_spawn(): pass",
    "vllm/model_executor/models/registry.py": "def _run_in_subprocess(call): pass",
    "vllm/plugins.py": "def load_general_plugins(): pass",
    "torch/__init__.py": "class cuda:\n    is_initialized = lambda: False\n",
    "setproctitle.py": "getproctitle = setproctitle = lambda *_: None",
    **{f"{name.replace('.', '/')}.py": "" for name in MODULES},
}


class SmallVllm:
    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self.python = str(folder / "bin/python")
        [self.packages] = folder.glob("lib/*/site-packages")
        self.write("tests.pth", f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
        for name, text in FILES.items():
            self.write(name, text)
        self.install("1")

    def install(self, version):
        self.write("vllm/__init__.py", PACKAGE.format(version=version))

    def write(self, name, text):
        (path := self.packages / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

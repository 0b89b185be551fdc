"""A poold that has the engine from docs/developing/architecture.md, and a server for that engine to run."""

import re
import sys

from tests.support.pool import ROOT

SERVER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(503 if os.path.exists(f"{sys.argv[0]}.{os.getpid()}.sick") else 200, {})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(200, {"choices": [{"message": {"content": asked["messages"][0]["content"].upper()}}]})

    def answer(self, status, value):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)

ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""


def example(heading):
    """The code under that heading of the page."""
    page = (ROOT / "docs/developing/architecture.md").read_text()
    return re.search(rf"### {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]


def poold_with_tiny_engine(folder):
    code = example("An engine")
    (script := folder / "tiny_poold.py").write_text(f"{code}\nfrom poold.cli import main\nmain()\n")
    return [sys.executable, str(script)]


def tiny_spec(folder):
    """Its server answers a chat in capitals. Its /health fails while the file SERVER.PID.sick exists."""
    (server := folder / "tiny-server").write_text(f"#!{sys.executable}{SERVER}")
    server.chmod(0o755)
    return {"engine": "tiny", "model_path": str(server), "memory_gib": 1, "fake": False}

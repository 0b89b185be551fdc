"""A server that is no engine of poold's: `python any_server.py PORT_OR_SOCKET [WORD]...`.

It uses only the standard library, so that it runs in a container too, and prints each request that it gets.
"""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

SOUND = bytes(range(256)) * 64
may_finish = threading.Event()
seen = []


class Handler(BaseHTTPRequestHandler):
    """It speaks HTTP/1.0, so a body without a length ends with its connection."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen.append(f"{self.command} {self.path}")
        path = self.path.partition("?")[0]
        if "KEY" in os.environ and self.headers["Authorization"] != f"Bearer {os.environ['KEY']}":
            self.send(401, "text/plain", b"no key")
        elif path == "/health" and os.environ.get("HEALTH"):
            self.send(int(os.environ["HEALTH"]), "text/plain", b"still loading")
        elif path == "/v1/audio/speech":
            self.send(200, "audio/wav", SOUND[:100], length=False)
            if b"slowly" in body:
                may_finish.wait()
            self.wfile.write(SOUND[100:])
        elif path == "/finish":
            may_finish.set()
            self.send(204, "text/plain", b"")
        elif b'"stream":true' in body.replace(b" ", b""):
            self.send(200, "text/event-stream", b'data: {"n": 1}\r\n\r\ndata: {"n": 2}\r\n\r\n', length=False)
        else:
            self.send(418 if path == "/api/teapot" else 200, "application/json", json.dumps(self.echo(body)).encode())

    def echo(self, body):
        return {
            "choices": [{"message": {"content": "from any server"}}],
            "line": seen[-1],
            "seen": seen,
            "body": body.decode("latin-1"),
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "argv": sys.argv[2:],
            "files": {word: Path(word).read_text() for word in sys.argv[2:] if os.path.isfile(word)},  # noqa: PTH113
            "env": dict(os.environ),
        }

    def send(self, status, kind, data, length=True):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Set-Cookie", "a=b")
        if length:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def address_string(self):
        return "a client"

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer


if __name__ == "__main__":
    print("any server starts", flush=True)
    if "KEY" in os.environ:
        print("its key is", os.environ["KEY"], flush=True)
    if sys.argv[1].isdecimal():
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    ThreadingUnixStreamServer(sys.argv[1], Handler).serve_forever()

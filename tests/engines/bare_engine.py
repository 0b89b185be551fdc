"""An engine, fake or real, started directly and with no poold around it."""

import http.client
import json
import os
import signal
import subprocess
import time
from contextlib import closing, suppress

import psutil

from tests.support.waiting import free_port


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value


def events(response):
    """The data of each server-sent event as it comes: parsed, but for "[DONE]"."""
    for line in response:
        if line.startswith(b"data: "):
            yield "[DONE]" if line == b"data: [DONE]\n" else json.loads(line[6:])


class BareEngine:
    def __init__(self, command, log, env):
        self.port = free_port()
        self.log = log
        self._connections = []
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                env=os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"} | env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def ready(self, timeout=60):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(ConnectionError):
                return self.call("/health")[0] == 200

        wait_for(answers, timeout)
        return self

    def send(self, path, body=None, headers=()):
        """Send a GET, or with a body a POST, and return the connection without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._connections.append(connection)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {"Content-Type": "application/json", **dict(headers)}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=()):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            is_json = "json" in response.getheader("Content-Type", "")
            return response.status, json.load(response) if is_json else response.read().decode()

    def ok(self, path, body=None, headers=()):
        status, reply = self.call(path, body, headers)
        assert status == 200, reply
        return reply

    def stream(self, path, body):
        response = self.send(path, body | {"stream": True}).getresponse()
        assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream")
        return events(response)

    def metric(self, name):
        [line] = [line for line in self.ok("/metrics").splitlines() if line.startswith(f"vllm:{name}{{")]
        return float(line.split()[-1])

    def core(self):
        children = psutil.Process(self.process.pid).children()
        [core] = [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]
        return core

    def close(self):
        for connection in self._connections:
            connection.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

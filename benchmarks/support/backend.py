"""An engine that costs next to nothing, so that what is measured is the proxy in front of it.

It streams as vLLM does: at each step, one write for every open stream. POST /pace sets how.
A chat that sets max_tokens gets that many tokens, each of which holds the time at which it was written.
"""

import argparse
import asyncio
import json
import re
import time

import httptools
import uvloop

MODEL = "bench"
_HEAD = {"id": "chatcmpl-" + "0" * 32, "created": 1_700_000_000, "model": MODEL}
_USAGE = {"prompt_tokens": 250, "total_tokens": 266, "completion_tokens": 16}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_WANTS_STREAM = re.compile(rb'"stream": ?true')
_WANTS_USAGE = re.compile(rb'"include_usage": ?true')
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')


def _json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def _whole(value, status=b"200 OK"):
    body = _json(value)
    return b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(**fields):
    return _chunk(b"data: %b\n\n" % _json(_HEAD | {"object": "chat.completion.chunk"} | fields))


def _delta(text, finish_reason=None):
    return _event(choices=[{"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": finish_reason}])


_MESSAGE = {"index": 0, "message": {"role": "assistant", "content": " word" * 16}, "finish_reason": "stop"}
_ANSWER = _whole(_HEAD | {"object": "chat.completion", "choices": [_MESSAGE], "usage": _USAGE})
_TOKEN, _FINISH, _COUNTS = _delta(" word"), _delta("", "length"), _event(choices=[], usage=_USAGE)
EVENT_BYTES = len(_TOKEN.split(b"\r\n")[1])
_DONE = _chunk(b"data: [DONE]\n\n") + _chunk(b"")


def _named(kind, **fields):
    return _chunk(b"event: response.%b\ndata: %b\n\n" % (kind.encode(), _json({"type": f"response.{kind}"} | fields)))


def _response(prompt_bytes, words):
    part = {"type": "output_text", "text": " word" * words, "annotations": []}
    message = {"type": "message", "id": "msg_0", "role": "assistant", "status": "completed", "content": [part]}
    usage = {"input_tokens": prompt_bytes // 4, "output_tokens": words}
    return {"id": "resp_0", "object": "response", "status": "completed", "output": [message], "usage": usage}


_BEGUN = {"id": "resp_0", "object": "response", "status": "in_progress", "output": []}
_PLACE = {"item_id": "msg_0", "output_index": 0, "content_index": 0}
_OPENING = (
    _named("created", response=_BEGUN)
    + _named("in_progress", response=_BEGUN)
    + _named("output_item.added", output_index=0, item={"type": "message", "id": "msg_0", "content": []})
    + _named("content_part.added", **_PLACE, part={"type": "output_text", "text": ""})
)
_TEXT_DELTA = _named("output_text.delta", **_PLACE, delta=" word", logprobs=[], sequence_number=4)
_PAGES = {
    b"/health": _whole({}),
    b"/v1/models": _whole({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]}),
}


class Engine:
    def __init__(self):
        self.pace = {"step_s": 0.003, "tokens": 1000, "tokens_a_step": 1, "hold": False}
        self.streams = {}
        """The tokens that each connection has still to get."""
        self.sent = 0

    async def run(self):
        due = 0
        while True:
            # An engine that falls behind does not catch up.
            due = max(due + self.pace["step_s"], time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            count = self.pace["tokens_a_step"]
            for connection, left in list(self.streams.items()):
                if left > 0 and not connection.paused:
                    connection.transport.write((connection.token or _delta(f"@{time.monotonic():.4f}")) * count)
                    self.streams[connection] -= count
                    self.sent += count
                elif left <= 0 and not self.pace["hold"]:
                    connection.transport.write(connection.ending)
                    del self.streams[connection]


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self.paused = False
        self._engine = engine
        self._pieces = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, exc):
        self._engine.streams.pop(self, None)

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, url):
        self._url = url

    def on_message_complete(self):
        body = b"".join(self._pieces)
        self._pieces.clear()
        self.transport.write(self._reply(body))

    def _reply(self, body):
        engine = self._engine
        if self._url == b"/v1/chat/completions":
            if not _WANTS_STREAM.search(body):
                return _ANSWER
            limit = _MAX_TOKENS.search(body)
            self.token = None if limit else _TOKEN
            self.ending = _FINISH + (_COUNTS if _WANTS_USAGE.search(body) else b"") + _DONE
            engine.streams[self] = int(limit[1]) if limit else engine.pace["tokens"]
            return _STREAM_HEAD
        if self._url == b"/v1/responses":
            if not _WANTS_STREAM.search(body):
                return _whole(_response(len(body), 200))
            self.token, engine.streams[self] = _TEXT_DELTA, engine.pace["tokens"]
            self.ending = _named("completed", response=_response(len(body), engine.pace["tokens"])) + _chunk(b"")
            return _STREAM_HEAD + _OPENING
        if self._url == b"/pace":
            engine.pace |= json.loads(body)
            return _whole({"sent": engine.sent, "streams": len(engine.streams)})
        return _PAGES.get(self._url) or _whole({}, b"404 Not Found")


async def serve(port):
    engine = Engine()
    await asyncio.get_running_loop().create_server(lambda: Connection(engine), "127.0.0.1", port, backlog=4096)
    await engine.run()


if __name__ == "__main__":
    flags = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_argument("--port", type=int, required=True)
    uvloop.run(serve(flags.parse_known_args()[0].port))

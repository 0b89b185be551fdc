"""vLLM's WebSocket for speech to text. Each piece of audio becomes one word."""

import asyncio
import base64
import hashlib
import json
import os
import time

from aiohttp import WSMsgType, web

from ..errors import ApiError
from .call import ApiCall, whole

PROMPT_TOKENS = 9


async def connect(request: web.Request) -> web.StreamResponse:
    socket = web.WebSocketResponse(max_msg_size=16 << 20)
    await socket.prepare(request)
    session = _Session(request, socket)
    await socket.send_json(
        {"type": "session.created", "id": f"sess-{os.urandom(8).hex()}", "created": int(time.time())}
    )
    try:
        async for message in socket:
            if message.type is not WSMsgType.TEXT:
                break
            await session.take(message.data)
    finally:
        if session.generation:
            session.generation.cancel()
    return socket


class _Session:
    def __init__(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        self.generation: asyncio.Task[None] | None = None
        self._request = request
        self._socket = socket
        self._call: ApiCall | None = None
        self._audio: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def take(self, text: str) -> None:
        try:
            event = json.loads(text)
        except ValueError:
            return await self._refuse("Invalid JSON", "invalid_json")
        match event:
            case {"type": "session.update", "model": str(model)}:
                try:
                    self._call = ApiCall(self._request, {"model": model})
                except ApiError:
                    await self._refuse(f"The model `{model}` does not exist.", "model_not_found")
            case {"type": "session.update"}:
                await self._refuse("Missing required field: model", "invalid_event")
            case {"type": "input_audio_buffer.append", "audio": str(audio)}:
                if sound := _samples_in(audio):
                    self._audio.put_nowait(sound)
                else:
                    await self._refuse("Invalid audio data", "invalid_audio")
            case {"type": "input_audio_buffer.commit"}:
                if self._call is None:
                    await self._refuse("Model not validated. Send a session.update event.", "model_not_validated")
                elif event.get("final"):
                    self._audio.put_nowait(None)
                elif self.generation is None or self.generation.done():
                    self.generation = asyncio.create_task(self._transcribe(self._call))
            case {"type": kind} if kind != "input_audio_buffer.append":
                await self._refuse(f"Unknown event type: {kind}", "unknown_event")
            case _:
                await self._refuse("The event is not valid.", "processing_error")
        return None

    async def _transcribe(self, call: ApiCall) -> None:
        words = []
        while sound := await self._audio.get():
            with call.job() as job:
                word, _, _ = await whole(job, call.script(hashlib.sha256(sound).hexdigest(), "", 1))
            words.append(word)
            await self._socket.send_json({"type": "transcription.delta", "delta": word})
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(words)}
        usage["total_tokens"] = sum(usage.values())
        await self._socket.send_json({"type": "transcription.done", "text": "".join(words), "usage": usage})
        self._audio = asyncio.Queue()

    async def _refuse(self, message: str, code: str) -> None:
        await self._socket.send_json({"type": "error", "error": message, "code": code})


def _samples_in(audio: str) -> bytes:
    """Empty unless it is PCM16."""
    try:
        sound = base64.b64decode(audio)
    except ValueError:
        return b""
    return b"" if len(sound) % 2 else sound

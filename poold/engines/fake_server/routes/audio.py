"""Transcription and translation of a multipart upload. The text depends on the file's bytes."""

import email.policy
import hashlib
import math

from aiohttp import web

from .call import ApiCall, events, invalid, record, reply, whole

BYTES_PER_SECOND = 32_000  # 16-bit mono at 16 kHz


async def transcribe(request: web.Request) -> web.StreamResponse:
    raw = await request.read()
    form = _form(request.headers.get("Content-Type", ""), raw)
    sound = form.pop("file", b"")
    fields = {name: value.decode(errors="replace") for name, value in form.items()}
    record(request, raw, fields)
    if not sound:
        raise invalid("file", "an uploaded file")
    call = ApiCall(request, {"model": fields.get("model")})
    script = call.script(hashlib.sha256(sound).hexdigest(), "", None)
    job = call.job()
    if fields.get("stream", "").lower() != "true":
        with job:
            said, _, _ = await whole(job, script)
        seconds = math.ceil(len(sound) / BYTES_PER_SECOND)
        return reply({"text": said, "usage": {"type": "duration", "seconds": seconds}})
    head = {"id": f"transcribe-{call.id}", "object": "transcription.chunk", "created": call.created}
    async with events(request) as stream:
        with job:
            async for piece in job.say(script):
                choice = {"delta": {"content": piece.text}, "finish_reason": piece.finish}
                await stream.data({**head, "model": call.model, "choices": [choice]})
        await stream.write(b"data: [DONE]\n\n")
    return stream


def _form(content_type: str, raw: bytes) -> dict[str, bytes]:
    # aiohttp's reader would consume the body, whose exact bytes /fake/state reports.
    header = f"Content-Type: {content_type}\r\n\r\n".encode(errors="replace")
    form = {}
    for part in email.message_from_bytes(header + raw, policy=email.policy.HTTP).walk():
        name, value = part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True)
        if isinstance(name, str) and isinstance(value, bytes):
            form[name] = value
    return form

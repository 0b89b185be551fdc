import asyncio
import subprocess

import aiohttp
import anthropic
import openai
import pytest

from tests.support.pool import Stream, say
from tests.support.programs import program
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.slow

SOON = {"keep_alive_s": 0.1}
ASK = {"model": "m", "max_tokens": 8}


async def openai_chat(node):
    async with node.openai() as client:
        stream = await client.chat.completions.create(**ASK, messages=say("Hi"), stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def openai_responses(node):
    async with node.openai() as client, client.responses.stream(model="m", input="Hi") as stream:
        return (await stream.get_final_response()).output_text


async def anthropic_messages(node):
    async with (
        anthropic.AsyncAnthropic(base_url=node.url(), api_key="none", max_retries=0) as client,
        client.messages.stream(**ASK, messages=say("Hi")) as stream,
    ):
        return await stream.get_final_text()


CLIENTS = (openai_chat, openai_responses, anthropic_messages)


async def unloaded(node, *args, **fields):
    await node.register("m", args=["--fake-start-s=1", *args], **fields)
    await node.admin("m", "sleep", {"level": 3})


async def test_official_clients_read_a_stream_that_began_with_keep_alives(nodes):
    node = await nodes(router=SOON)
    await unloaded(node, fake_response="Here I am")
    chat, messages = await node.stream("m"), await node.stream("m", path="/v1/messages", max_tokens=8)
    assert await chat.response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
    assert await messages.response.content.readuntil(b"\n\n") == b'event: ping\ndata: {"type": "ping"}\n\n'
    assert chat.response.headers["X-Request-Id"]

    assert await asyncio.gather(*(ask(node) for ask in CLIENTS)) == ["Here I am"] * 3

    assert (await chat.rest()).text == "Here I am"
    await messages.rest()


async def test_official_clients_raise_on_a_failure_after_keep_alives(nodes):
    node = await nodes(router=SOON, worker={"crash_limit": 1})
    await node.register("m", args=["--fake-start-s=2", "--fake-fail-start=ValueError: no such layer"], wait=False)

    errors = await asyncio.gather(*(ask(node) for ask in CLIENTS), return_exceptions=True)

    assert [type(each) for each in errors] == [openai.APIError, openai.APIError, anthropic.APIStatusError]
    assert all("no such layer" in str(each) for each in errors) and errors[2].status_code == 200
    # This failure comes before the first keep-alive.
    assert (await node.chat("m", stream=True)).status == 502


async def test_an_engines_refusal_after_keep_alives_is_an_error_event_in_its_own_words(nodes):
    node = await nodes(router=SOON)
    await unloaded(node, max_model_len=300, memory_gib=1)
    long = "word " * 1000
    paths = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
    streams = await asyncio.gather(*(node.stream("m", long, path=path, max_tokens=8) for path in paths))

    for stream in streams:
        [error] = (await stream.rest()).errors
        assert "maximum context length" in error["message"]
    assert (await node.chat("m", long, stream=True)).status == 400


async def test_a_fallback_can_still_answer_after_keep_alives(nodes):
    node = await nodes(router=SOON, worker={"crash_limit": 1})
    await node.register("other", fake_response="From the fallback")
    broken = ["--fake-start-s=2", "--fake-fail-start=ValueError: no"]
    await node.register("m", args=broken, fallbacks=["other"], wait=False)
    await node.instance_when("m", detail="loading")
    stream = await (await node.stream("m")).rest()
    assert (stream.text, stream.keep_alives > 0) == ("From the fallback", True)


async def test_a_streamed_transcription_gets_keep_alives(nodes):
    node = await nodes(router=SOON)
    await unloaded(node)
    form = aiohttp.FormData({"model": "m", "stream": "true"})
    form.add_field("file", b"RIFF", filename="a.wav")
    async with node.session.post(node.url() + "/v1/audio/transcriptions", data=form) as reply:
        assert await reply.content.readuntil(b"\n\n") == b": keep-alive\n\n"


async def test_none_are_sent_when_turned_off_or_to_an_unstreamed_request(nodes):
    for router, streamed in (({"keep_alive_s": 0}, True), (SOON, False)):
        node = await nodes(router=router)
        await unloaded(node)
        reply = await node.chat("m", stream=streamed)
        assert reply.status == 200 and reply.body.startswith(b"data: {" if streamed else b"{")


NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; }} }}
}}
"""


@pytest.mark.slow
async def test_a_stream_behind_a_default_nginx_outlasts_a_70_s_start(nodes, tmp_path):
    nginx, node, port = program("nginx", "apt install nginx-light"), await nodes(), free_port()
    (config := tmp_path / "nginx.conf").write_text(NGINX.format(folder=tmp_path, port=port, upstream=node.url()))

    async def proxied():
        try:
            return await node.session.post(
                f"http://127.0.0.1:{port}/v1/chat/completions", json=ASK | {"messages": say("Hi"), "stream": True}
            )
        except aiohttp.ClientConnectorError:
            return None

    with subprocess.Popen([nginx, "-e", "stderr", "-c", config]) as proxy:
        try:
            await node.register("m", args=["--fake-start-s=70"], fake_response="Here I am", wait=False)
            stream = await Stream(await until(proxied)).rest()
        finally:
            proxy.terminate()
    assert (stream.response.status, stream.text, stream.keep_alives >= 2) == (200, "Here I am", True)

"""Which paths reach an engine, in what form, and from which web pages."""

import hashlib
import random

import anthropic
import openai
import pytest
from yarl import URL

from poold.protocols.registry import ENDPOINTS
from tests.support.pool import say

ANY_JSON = {"input": "a b", "prompt": "a b", "messages": say("a b"), "max_tokens": 2, "tokens": [1], "texts": ["a"]}
ANY_JSON |= {"query": "a", "documents": ["b"], "text_1": "a", "text_2": "b"}
SAFE = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v2/embed",
    "/v1/messages",
    "/pooling",
    "/classify",
    "/v1/messages/count_tokens",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/tokenize",
    "/detokenize",
]
AUDIO = ["/v1/audio/transcriptions", "/v1/audio/translations"]
# These are tested with a command's server, since vLLM lacks them.
OF_OTHER_SERVERS = ["/v1/audio/speech", "/v1/images/generations", "/v1/images/edits", "/infill"]


def form(*parts):
    heads = {"file": b'name="file"; filename="a.wav"', "model": b'name="model"'}
    body = b"".join(b"--edge\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (heads[n], v) for n, v in parts)
    return body + b"--edge--\r\n"


async def upload(pool, body, path=AUDIO[0], headers=None):
    headers = (headers or pool.headers(path)) | {"Content-Type": "multipart/form-data; boundary=edge"}
    return await pool.post(path, data=_pieces(body), headers=headers)


async def _pieces(body):
    for at in range(0, len(body), 100_000):
        yield body[at : at + 100_000]


async def test_every_safe_route_reaches_the_engine_unchanged(pool):
    assert {endpoint.path for endpoint in ENDPOINTS} == {*SAFE, *AUDIO, *OF_OTHER_SERVERS}
    body = {"model": "a", "invented": [1, {"x": None}], **ANY_JSON}
    for path in SAFE:
        reply = await pool.post(path, body)
        last = (await pool.engine("a"))["last"]
        # poold stores responses itself.
        sent = body | {"store": False} if path == "/v1/responses" else body
        assert (reply.status, last["path"], last["body"]) == (200, path, sent), reply


@pytest.mark.parametrize("path", AUDIO)
async def test_a_large_file_before_the_model_is_routed(pool, path):
    body = form(("file", random.Random(0).randbytes(5_000_000)), ("model", b"b"))
    assert (await upload(pool, body, path))["text"]
    last = (await pool.engine("b"))["last"]
    assert (last["path"], last["body_sha256"]) == (path, hashlib.sha256(body).hexdigest())


async def test_a_form_goes_through_a_split_and_obeys_the_keys_models(pool, make_key):
    assert (await upload(pool, form(("model", b"declared"), ("file", b"sound")))).status == 200
    renamed = form(("model", b"b"), ("file", b"sound"))
    assert (await pool.engine("b"))["last"]["body_sha256"] == hashlib.sha256(renamed).hexdigest()

    key = await make_key(pool, models=["a"])
    twice = form(("model", b"a"), ("file", b"sound"), ("model", b"a-legal"))
    assert (await upload(pool, twice, headers=key.headers)).error == (403, "forbidden")


async def test_a_broken_form_is_explained(pool):
    assert "model is required" in (await upload(pool, form(("file", b"sound")))).message
    assert "cut short" in (await upload(pool, form(("model", b"a"), ("file", b"sound"))[:-12])).message
    assert "multipart/form-data" in (await pool.post(AUDIO[0], {"model": "a"})).message


@pytest.mark.parametrize(("role", "prefix"), [("router", ""), ("worker", "/proxy/b")])
async def test_no_other_path_reaches_an_engine(pool, role, prefix):
    paths = [
        "/sleep",
        "/collective_rpc",
        "/invocations",
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
        "/v1/chat/completions/render",
        "/v1/../sleep",
        "/v1/%2e%2e/sleep",
        "/v1/chat/completions/../../../sleep",
        "/v1/chat/completions/..%2f..%2f..%2fsleep",
        "/v1/chat/completions%2f..%2f..%2f..%2fsleep",
        "/v1/chat/completions;/sleep",
        "/v1/chat/completions%3f/sleep",
        "/v1/chat/completions%00",
        "/v1/chat/completions%0a",
        "/v1/chat/completions%20HTTP/1.1%0d%0a",
        "/V1/CHAT/COMPLETIONS",
        "/v1/chat/completions/",
        "/v1//chat/completions",
        "/v1/%252e%252e/sleep",
        "/v1/responses/resp_1/other",
        "/%73leep",
    ]
    before, body = await pool.engine("b"), {"model": "b", **ANY_JSON}

    async def post(path):
        url = URL(pool.url(role) + prefix + path, encoded=True)
        async with pool.session.post(url, json=body, headers=pool.headers(path, role)) as reply:
            return reply.status, "X-Poold-Error" in reply.headers

    assert {path: await post(path) for path in paths} == dict.fromkeys(paths, (404, True))
    after = await pool.engine("b")
    assert (after["requests"], after["sleeps"]) == (before["requests"], before["sleeps"])
    assert await post("/v1/%63ompletions?level=2") == (200, False)
    assert (await pool.engine("b"))["last"]["path"] == "/v1/completions"


async def test_an_engine_stores_no_responses_itself(pool):
    assert (await pool.engine("a"))["env"]["VLLM_ENABLE_RESPONSES_API_STORE"] == "0"


async def test_client_errors_take_no_instance_out(pool):
    before = await pool.instance("b")
    for _ in range(50):
        refused = await pool.chat("b", temperature=-1)
        assert (refused.status, refused["error"]["type"]) == (400, "BadRequestError")
    assert (await pool.chat("b")).text
    after = await pool.instance("b")
    assert (after["pid"], after["crashes"], after["inflight_requests"]) == (before["pid"], 0, 0)


@pytest.mark.parametrize("library", [openai, anthropic])
async def test_errors_raise_the_right_class_in_the_official_clients(pool, make_key, library):
    async def ask(secret, model, **fields):
        request = {"model": model, "messages": say("Hello"), "max_tokens": 2, "extra_body": fields}
        if library is openai:
            async with pool.openai(secret) as client:
                return await client.chat.completions.create(**request)
        async with anthropic.AsyncAnthropic(base_url=pool.url(), api_key=secret, max_retries=0) as client:
            return await client.messages.create(**request)

    free, limited = await make_key(pool), await make_key(pool, models=["a"], rpm=1)
    await ask(limited.secret, "a")
    await pool.register("halted", wait=False, min_replicas=0)
    await pool.admin("halted", "stop")
    for kind, words, secret, model, fields in [
        (library.AuthenticationError, "not known", "wrong", "a", {}),
        (library.PermissionDeniedError, "may not use", limited.secret, "b", {}),
        (library.RateLimitError, "per minute", limited.secret, "a", {}),
        (library.NotFoundError, "no model", free.secret, "absent", {}),
        (library.BadRequestError, "temperature", free.secret, "a", {"temperature": -1}),
        (library.InternalServerError, "stopped", free.secret, "halted", {}),
    ]:
        with pytest.raises(kind, match=words):
            await ask(secret, model, **fields)
    await pool.call("DELETE", "/admin/models/halted")


async def test_a_listed_origin_may_use_the_inference_routes(pool):
    page = {"Origin": "https://chat.example"}
    asking = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for path in ("/v1/chat/completions", "/rerank", "/v1/models"):
        preflight = await pool.call("OPTIONS", path, headers=asking)
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
        assert preflight.headers["Access-Control-Allow-Origin"] == page["Origin"]

    keyed = page | pool.headers("/v1")
    stream = await (await pool.stream("a", headers=keyed)).rest()
    replies = [await pool.chat("a", headers=keyed), await pool.chat("a", headers=page), stream.response]
    for reply in (*replies, await pool.get("/v1/models", headers=keyed)):
        assert reply.headers.getall("Access-Control-Allow-Origin") == [page["Origin"]]
        assert "x-ratelimit-remaining-tokens" in reply.headers["Access-Control-Expose-Headers"]


async def test_other_origins_and_the_admin_routes_get_no_cors(pool):
    other, listed = {"Origin": "https://other.example"}, {"Origin": "https://chat.example"}
    for reply in (
        await pool.call("OPTIONS", "/v1/chat/completions", headers=other),
        await pool.chat("a", headers=other | pool.headers("/v1")),
        await pool.call("OPTIONS", "/admin/keys", headers=listed),
        await pool.get("/admin/keys", headers=listed | pool.headers("/admin")),
    ):
        assert "Access-Control-Allow-Origin" not in reply.headers, reply


async def test_without_keys_only_listed_pages_are_served(nodes):
    node = await nodes(router={"cors_origins": ["http://localhost:3000"]})
    listed = {"Origin": "http://localhost:3000"}
    assert (await node.get("/v1/models", headers=listed)).status == 200
    for path, headers in [
        ("/admin/models", listed),
        ("/v1/models", {"Origin": "https://other.example"}),
        ("/v1/models", {"Origin": "null"}),
        ("/v1/models", {"Host": "other.example"}),
    ]:
        assert (await node.get(path, headers=headers)).error == (403, "forbidden")


async def test_an_origin_that_could_never_match_is_refused(nodes):
    node = nodes.make(router={"cors_origins": ["https://chat.example/"]})
    node.launch()
    assert await node.exit() == 2
    assert "router.cors_origins" in node.log

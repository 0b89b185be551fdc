"""Someone else's service as a model."""

import asyncio
import json
import re
import ssl
import subprocess
import tomllib
from contextlib import closing, suppress

import pytest
import trustme
from aiohttp import web

from tests.support.commands import poold
from tests.support.pool import ROOT
from tests.support.programs import program
from tests.support.waiting import free_port, until

KEY = "sk-the-pools-own-key"
USAGE = {"prompt_tokens": 3, "completion_tokens": 5}


class Service:
    def __init__(self):
        self.calls = []
        self.status = 200
        self.app = web.Application()
        self.app.router.add_route("*", "/{path:.*}", self._answer)

    async def _answer(self, request):
        self.calls.append((request.path_qs, dict(request.headers), body := await request.json()))
        if self.status != 200:
            error = {
                "error": {
                    "message": f"No, {request.headers.get('Authorization')} at {request.path_qs}",
                    "code": "invalid_api_key",
                }
            }
            return web.json_response(error, status=self.status, headers={"Retry-After": "17"})
        if not body.get("stream"):
            return web.json_response({"choices": [{"message": {"content": "paid"}}], "usage": USAGE})
        events = [{"choices": [{"delta": {"content": "paid"}}]}, {"choices": [], "usage": USAGE}]
        text = "".join(f"data: {each}\n\n" for each in (*map(json.dumps, events), "[DONE]"))
        return web.Response(text=text, content_type="text/event-stream")


@pytest.fixture
async def service(aiohttp_server):
    made = Service()
    made.server = await aiohttp_server(made.app)
    url = str(made.server.make_url("/openai/v1/"))
    made.spec = {"engine": "remote", "url": url, "api_key": KEY, "served_name": "big"}
    return made


async def test_it_serves_under_the_gateways_rules_and_keeps_both_keys_apart(nodes, service):
    idle = {"level1_after_s": 0.01, "level2_after_s": 0.02, "unload_after_s": 0.03}
    keys = {"api_keys": ["client-key"], "admin_key": "admin-key"}
    node = await nodes(router=keys, sleep=idle, worker={"simulated_gpus": [24], "hang_timeout_s": 1})
    (file := node.folder / "models.toml").write_text(
        "[models.paid]\n" + "".join(f'{name} = "{value}"\n' for name, value in service.spec.items())
    )
    await poold(node, "apply", file)
    assert (await node.chat("paid", headers={"x-api-key": "client-key", "Cookie": "a=b"})).text == "paid"
    assert (await (await node.stream("paid")).rest()).text == "paid"
    await node.restart(15)
    instance = await node.instance_when("paid", level_name="ACTIVE")
    assert (instance["pid"], instance["port"], instance["allocation"]["devices"]) == (None, None, [])
    assert len(service.calls) == 2
    for path, headers, body in service.calls:
        assert (path, headers["Authorization"], body["model"]) == (
            "/openai/v1/chat/completions",
            f"Bearer {KEY}",
            "big",
        )
        assert "client-key" not in str(headers) and "Cookie" not in headers
    (row,) = (await node.get("/admin/usage"))["usage"]
    assert (row["model"], row["requests"], row["completion_tokens"]) == ("paid", 2, 10)

    assert "Nothing to change" in (await poold(node, "apply", file)).out
    file.write_text((await poold(node, "export")).out)
    assert "Nothing to change" in (await poold(node, "apply", file)).out
    await poold(node, "models", "set", "paid", "description=Costs money")
    await node.chat("paid")
    assert service.calls[-1][1]["Authorization"] == f"Bearer {KEY}"
    shown = [(await node.get(f"/admin/{path}")).body.decode() for path in ("models", "events", "models/paid/logs")]
    assert KEY not in "".join([*shown, file.read_text(), node.log])
    await poold(node, "models", "set", "paid", "api_key=sk-the-next-key")

    async def uses_the_next():
        return (await node.chat("paid")).text and service.calls[-1][1]["Authorization"] == "Bearer sk-the-next-key"

    await until(uses_the_next)


@pytest.mark.parametrize("hosts", [1, 2])
async def test_its_failures_are_clear_and_never_look_like_the_clients_own(nodes, service, hosts):
    node = await nodes() if hosts == 1 else (await nodes.cluster(1))[0]
    await node.register("paid", fake=False, **service.spec)
    expected = {
        401: (502, "Your own key is not the cause"),
        429: (429, "is limiting the pool's requests"),
        500: (502, "answered 500"),
        307: (502, "a redirect"),
        400: (400, "No, Bearer ****"),
    }
    for service.status, (status, cause) in expected.items():
        reply = await node.chat("paid")
        assert (reply.status, cause in reply.message, KEY.encode() in reply.body) == (status, True, False), reply
        assert status != 429 or reply.headers["Retry-After"] == "17"
    await node.register("gone", fake=False, **service.spec | {"url": f"http://127.0.0.1:{free_port()}/v1"})
    assert "The remote service of 'gone' failed. Cannot connect" in (await node.chat("gone")).message
    service.status = 200
    assert (await node.chat("paid")).text == "paid"
    assert (await node.model("paid"))["instances"][0]["crashes"] == 0


@pytest.fixture
def tls(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tls


@pytest.fixture
async def secure_port(aiohttp_server, tls):
    return (await aiohttp_server(Service().app, ssl=tls)).port


async def test_https_is_verified(nodes, secure_port, tmp_path):
    hosts = ("localhost", "127.0.0.1")
    models = {host: {"engine": "remote", "url": f"https://{host}:{secure_port}"} for host in hosts}
    node = await nodes(env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")}, models=models)
    assert (await node.chat("localhost")).text == "paid"
    assert "certificate verify failed" in (await node.chat("127.0.0.1")).message


@pytest.fixture
async def proxy(tmp_path):
    """Its address, and its log."""
    port, log = free_port(), tmp_path / "proxy.log"
    (config := tmp_path / "proxy.conf").write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth me pass-word\n")
    command = [program("tinyproxy", "apt-get install tinyproxy-bin"), "-d", "-c", config]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            await until(lambda: "Accepting connections" in log.read_text())
            yield f"127.0.0.1:{port}", log
        finally:
            process.kill()


@pytest.fixture
async def secure_proxy(proxy, tls):
    """The address of TLS in front of tinyproxy, which has none of its own."""

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def serve(reader, writer):
        back, forth = await asyncio.open_connection(*proxy[0].split(":"))
        await asyncio.gather(copy(reader, forth), copy(back, writer))

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)) as server:
        yield f"localhost:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_only_remote_services_go_through_the_hosts_proxy(
    nodes, service, secure_port, proxy, secure_proxy, tmp_path, scheme
):
    address, log = proxy
    address = secure_proxy if scheme == "https" else address
    env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"{scheme}://me:pass%2Dword@{address}")
    env |= {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "NO_PROXY": "example.com, 127.0.0.2/31"}
    urls = {
        "plain": service.spec["url"],
        "secure": f"https://localhost:{secure_port}",
        "forged": f"https://127.0.0.1:{secure_port}",
        "closed": f"https://127.0.0.1:{free_port()}",
        "listed": f"http://127.0.0.2:{free_port()}",
    }
    models = {name: service.spec | {"url": url} for name, url in urls.items()}
    node = await nodes(env=env, models=models | {"local": {"fake": True}})
    assert (await node.chat("local")).status == 200
    assert "Cannot connect to 127.0.0.2" in (await node.chat("listed")).message
    assert "Request" not in log.read_text()
    for name in ("plain", "secure"):
        assert (await node.chat(name)).text == (await (await node.stream(name)).rest()).text == "paid"
    assert f"POST {urls['plain']}chat/completions" in log.read_text()
    assert f"CONNECT localhost:{secure_port}" in log.read_text()
    assert "certificate verify failed" in (await node.chat("forged")).message
    assert "the proxy answered" in (await node.chat("closed")).message


async def test_the_recipes_reach_the_paths_and_send_the_headers_that_their_services_expect(nodes, service):
    recipes = tomllib.loads((ROOT / "docs/models/remote.md").read_text().split("```")[-2].removeprefix("toml"))[
        "models"
    ]
    for spec in recipes.values():
        spec["url"] = re.sub(r"https?://[^/]+", f"http://127.0.0.1:{service.server.port}", spec["url"])
    env = {spec["api_key_env"]: f"{KEY}\r" for spec in recipes.values() if "api_key_env" in spec}
    node = await nodes(env=env, models=recipes | {"unset": recipes["azure"] | {"api_key_env": "NO_SUCH_KEY"}})
    bearer = {"Authorization": f"Bearer {KEY}"}
    expected = {
        "azure": ("/openai/v1/chat/completions", bearer),
        "azure-dated": ("/openai/deployments/DEPLOYMENT/chat/completions?api-version=2024-10-21", {"api-key": KEY}),
        "anthropic": ("/v1/chat/completions", bearer | {"anthropic-version": "2023-06-01"}),
        "gemini": ("/v1beta/openai/chat/completions", bearer),
        "bedrock": ("/openai/v1/chat/completions", bearer),
        "openrouter": ("/api/v1/chat/completions", bearer | {"X-Title": "Our pool"}),
        "ollama": ("/v1/chat/completions", {}),
    }
    usual = ("Host", "Content-Length", "Content-Type", "User-Agent", "X-Request-ID")
    for name in recipes:
        assert (await node.chat(name, store=False)).text == "paid"
        path, headers, body = service.calls[-1]
        assert (path, {each: value for each, value in headers.items() if each not in usual}) == expected[name]
        assert ("store" in body) == (name != "gemini")
    await node.post("/v1/messages", {"model": "anthropic"}, headers={"Anthropic-Version": "2020-01-01"})
    path, headers, _ = service.calls[-1]
    assert (path, headers["x-api-key"], headers["anthropic-version"]) == ("/v1/messages", KEY, "2023-06-01")
    assert "NO_SUCH_KEY, which api_key_env names, is not set" in (await node.chat("unset")).message


async def test_the_values_of_headers_and_of_the_query_are_hidden_and_kept(nodes, service):
    node = await nodes()
    url = service.spec["url"] + "?code=hush%2Bquery&v=1"
    await poold(node, "models", "add", "paid", "engine=remote", f"url={url}", "headers.X-Org=hush-header")
    (file := node.folder / "models.toml").write_text((await poold(node, "export")).out)
    assert "?code=***&v=***" in file.read_text() and "Nothing to change" in (await poold(node, "apply", file)).out
    file.write_text(file.read_text().replace("v=***", "v=2"))
    await poold(node, "apply", file)

    async def has_changed():
        return (await node.chat("paid")).text and service.calls[-1][0].endswith("?code=hush%2Bquery&v=2")

    await until(has_changed)
    assert service.calls[-1][1]["X-Org"] == "hush-header"
    service.status = 400
    paths = ("models", "events", "models/paid/logs", "models/paid/history")
    shown = [await node.chat("paid"), *[await node.get(f"/admin/{path}") for path in paths]]
    assert "hush" not in "".join([*(each.body.decode() for each in shown), file.read_text(), node.log])


async def test_a_busy_or_cold_model_spills_and_takes_over_once_it_can(nodes, service):
    local = {"fake": True, "fake_response": "local words", "capacity": 1, "fallbacks": ["paid"], "spill_after_s": 0.05}
    node = await nodes(models={"paid": service.spec, "local": local})
    await node.running("local")
    await node.admin("local", "sleep", {"level": 3})
    assert (await node.chat("local")).text == "paid"
    await node.instance_when("local", level_name="ACTIVE")
    assert (await node.chat("local")).text == "local words"

    held = await node.stream("local", fake={"hold_after": 1})
    assert (await node.chat("local")).text == "paid"
    service.status, calls = 429, len(service.calls)
    waiting = asyncio.create_task(node.chat("local"))
    await until(lambda: len(service.calls) > calls)
    await node.instance_when("local", queued_requests=1)
    held.close()
    assert (await waiting).text == "local words"


async def test_a_key_with_a_list_reaches_a_remote_fallback_only_if_it_names_it(nodes, service):
    local = {"fake": True, "min_replicas": 0, "fallbacks": ["paid"]}
    node = await nodes(router={"admin_key": "admin-key"}, models={"paid": service.spec, "local": local})
    await node.running("paid")
    await node.admin("local", "stop")

    async def ask_with(*models):
        key = await node.post("/admin/keys", {"name": f"k{len(models)}", "models": models})
        return await node.chat("local", headers={"Authorization": f"Bearer {key['key']}"})

    assert ((await ask_with("local")).error, service.calls) == ((503, "model_not_ready"), [])
    assert (await ask_with("local", "paid")).text == "paid"

"""Drives Debian's Firefox over WebDriver BiDi. Playwright needs commands that its ESR does not have."""

import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager
from itertools import count

import aiohttp

from tests.support.programs import program
from tests.support.waiting import free_ports, until

ENTER = "\ue007"
FIREFOX_SERVICES = (
    "app.normandy.enabled",
    "app.update.enabled",
    "browser.safebrowsing.malware.enabled",
    "browser.safebrowsing.phishing.enabled",
    "browser.search.update",
    "datareporting.healthreport.uploadEnabled",
    "datareporting.policy.dataSubmissionEnabled",
    "datareporting.usage.uploadEnabled",
    "dom.push.connection.enabled",
    "extensions.update.enabled",
    "media.gmp-manager.updateEnabled",
    "network.captive-portal-service.enabled",
    "network.connectivity-service.enabled",
    "toolkit.telemetry.unified",
)
# Every address but loopback goes to a proxy that does not exist.
ONLY_LOOPBACK = {
    "network.proxy.type": 1,
    "network.proxy.socks": "127.0.0.1",
    "network.proxy.socks5_remote_dns": True,
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
}


class Tab:
    def __init__(self, socket):
        self.errors = []
        self._socket, self._ids, self._context = socket, count(), None

    async def begin(self):
        await self._call("session.new", capabilities={})
        await self._call("session.subscribe", events=["log.entryAdded"])
        self._context = (await self._call("browsingContext.create", type="tab"))["context"]

    async def open(self, url):
        await self.do("browsingContext.navigate", url=url, wait="complete")

    async def do(self, method, **params):
        return await self._call(method, context=self._context, **params)

    async def evaluate(self, expression):
        done = await self._call(
            "script.evaluate",
            expression=f"JSON.stringify({expression})",
            target={"context": self._context},
            awaitPromise=False,
        )
        assert done["type"] == "success", done
        return json.loads(done["result"]["value"])

    async def shows(self, text):
        async def holds():
            return text in await self.evaluate("document.body.innerText")

        await until(holds, 30)

    async def find(self, **role_and_name):
        """Waits for an element, which may also be given by a selector as `css`."""
        css = role_and_name.get("css")
        locator = {"type": "css", "value": css} if css else {"type": "accessibility", "value": role_and_name}

        async def found():
            return (await self.do("browsingContext.locateNodes", locator=locator))["nodes"]

        try:
            return {"sharedId": (await until(found, 30))[0]["sharedId"]}
        except AssertionError:
            text = await self.evaluate("document.body.innerText")
            raise AssertionError(f"{role_and_name} is not in {text!r}. Errors: {self.errors}") from None

    async def click(self, role, name):
        origin = {"type": "element", "element": await self.find(role=role, name=name)}
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        await self._act("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    async def type(self, text):
        await self._act("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    async def _act(self, device, actions):
        await self.do("input.performActions", actions=[{"type": device, "id": device, "actions": actions}])

    async def _call(self, method, **params):
        await self._socket.send_json({"id": next(self._ids), "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=60))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@asynccontextmanager
async def firefox(folder):
    port, nowhere = free_ports(2)
    folder.mkdir()
    settings = dict.fromkeys(FIREFOX_SERVICES, False) | ONLY_LOOPBACK | {"network.proxy.socks_port": nowhere}
    (folder / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [program("firefox-esr", "install Firefox ESR"), "--headless", "--no-remote", "--profile", folder]
    with (log := folder / "output").open("wb") as output:
        process = subprocess.Popen(
            [*command, f"--remote-debugging-port={port}"],
            stdout=output,
            stderr=output,
            env=os.environ | {"HOME": str(folder), "MOZ_CRASHREPORTER_DISABLE": "1"},
            start_new_session=True,
        )
    try:
        await until(lambda: "WebDriver BiDi listening" in log.read_text(errors="replace"))
        async with aiohttp.ClientSession() as session, session.ws_connect(f"ws://127.0.0.1:{port}/session") as socket:
            await (tab := Tab(socket)).begin()
            yield tab
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

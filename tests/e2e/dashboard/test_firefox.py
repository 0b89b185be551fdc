"""One pass through the dashboard in Firefox."""

import pytest

from tests.e2e.dashboard.browser import PHONE, TWO_GPUS
from tests.e2e.dashboard.chatting import png
from tests.e2e.dashboard.firefox import ENTER, firefox
from tests.support.waiting import until

pytestmark = pytest.mark.slow


async def test_signing_in_a_dialog_every_page_and_a_chat(nodes, tmp_path):
    node = await nodes(**TWO_GPUS, router={"admin_key": "the-admin-key"})
    chat = {"capabilities": ["chat", "vision"], "defaults": {"fake": {"hold_after": 3}}}
    await node.register("m", memory_gib=4, fake_response=r"So \(x^2\) it is", **chat)
    (photo := tmp_path / "photo.png").write_bytes(png(1450))

    async def sign_in():
        await tab.find(css=".sign-in input:focus")
        await tab.type(f"the-admin-key{ENTER}")
        await tab.find(role="button", name="Sign out")

    async def is_drawn():
        text = await tab.evaluate("document.querySelector('main').innerText")
        return text and "Loading…" not in text

    async with firefox(tmp_path / "profile") as tab:
        await tab.open(node.url())
        await sign_in()
        await tab.click("button", "Sleep m")
        await tab.find(role="button", name="Wake m")

        await tab.click("link", "Chat")
        await tab.do("input.setFiles", element=await tab.find(css=".chat [type=file]"), files=[str(photo)])
        await tab.find(role="button", name="Remove image 1")
        await tab.click("textbox", "Message")
        await tab.type(f"A secret{ENTER}A draft")
        await tab.find(css=".markdown math msup")
        assert await tab.evaluate("document.querySelector('.turn img').src.startsWith('data:image/jpeg;')")
        await tab.do("browsingContext.reload", wait="complete")
        await tab.shows("Stopped, since the page was reloaded.")
        await tab.find(role="image", name="Attached image 1")
        assert await tab.evaluate("document.querySelector('.composer textarea').value") == "A draft"
        await tab.click("button", "Send")
        await node.engine_when("m", held=1)
        await tab.click("button", "Sign out")
        await sign_in()
        await tab.find(css=".turns:empty")

        await tab.click("link", "Keys")
        await tab.click("button", "New key")
        await tab.click("textbox", "Name")
        await tab.type(f"laptop{ENTER}")
        await tab.click("button", "Done")
        assert [each["name"] for each in (await node.get("/admin/keys"))["keys"]] == ["laptop"]

        await tab.do("browsingContext.setViewport", viewport=PHONE)
        links = await tab.evaluate("[...document.querySelectorAll('#tabs a')].map((each) => each.href)")
        assert len(links) > 10
        for link in (*links, f"{node.url()}/#models/m"):
            await tab.open(link)
            await until(is_drawn)
            assert await tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], link
        assert tab.errors == []

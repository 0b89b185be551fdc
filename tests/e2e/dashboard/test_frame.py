"""What holds on every page: signing in, liveness, the keyboard, themes, narrow screens and a path prefix."""

import signal
import zipfile
from itertools import zip_longest

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.e2e.dashboard.browser import (
    PHONE,
    TWO_GPUS,
    button,
    fill,
    model_row,
    off_the_screen,
    open_tab,
    region,
    row,
    serious_faults,
)
from tests.support.pool import ROOT
from tests.support.stand_ins.batch_files import Batch, lines

pytestmark = pytest.mark.slow

ADMIN_KEY = "admin-key-for-tests"
LONG_NAME = "an-organisation/" + "a-very-long-name" * 5
PAGES = ["Models", "Splits", "Weights", "Timeline", "Events", "Logs", "Report", "API keys", "Usage", "Audit"]
PAGES += ["Chat", "Batches"]


async def test_every_page_is_accessible_and_fits_a_phone_in_both_themes(nodes, visit):
    node = await nodes(**TWO_GPUS)
    await node.register(LONG_NAME, memory_gib=18, fake_response="# Title\n\n| a |\n|---|\n| b |\n\n```\ncode\n```")
    await node.register("broken", args=["--fake-fail-start", "RuntimeError: no"], memory_gib=1, wait=False)
    await node.call("PUT", "/admin/splits/canary", {"targets": {LONG_NAME: 1}})
    await node.call("PUT", "/admin/teams/research", {"budget": {"tokens": 10_000, "period": "day"}})
    await (await Batch.submit(node, lines(2, LONG_NAME))).ended()
    page = await visit(node, f"#chat/{LONG_NAME}", viewport=PHONE, color_scheme="dark")
    await fill(page, Message="Hello")
    await button(page, "Send").click()
    await expect(page.get_by_role("heading", name="Title")).to_be_visible()
    await node.post("/admin/keys", {"name": LONG_NAME, "team": "research", "rpm": 60, "models": [LONG_NAME]})

    async def check(what):
        await expect(page.get_by_text("Loading…")).to_have_count(0)
        assert (await off_the_screen(page), await serious_faults(page)) == ([], []), what

    async def check_pages():
        # Only the first ten have a key.
        for key, title in zip_longest("1234567890", PAGES):
            await (page.locator("main").press(key) if key else open_tab(page, title))
            await expect(region(page, title)).to_be_visible()
            await check(title)
        await page.goto(f"{node.url()}/#models/{LONG_NAME}")
        await expect(row(page, "It was added.")).to_be_visible()
        await check("a model")

    await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 19, 22)")
    await check_pages()
    for tab, opener in (("Overview", "Add model"), ("Overview", "Drain node-1"), ("Keys", "New key")):
        await open_tab(page, tab)
        await button(page, opener).click()
        await expect(page.get_by_role("dialog")).to_be_visible()
        await check(opener)
        await page.keyboard.press("Escape")
        await expect(button(page, opener)).to_be_focused()
    await button(page, "Light theme").click()
    await page.set_viewport_size({"width": 1280, "height": 800})
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(244, 246, 247)")
    await check_pages()


async def test_signing_in_and_an_outage_behind_a_path_prefix(nodes, visit, aiohttp_server):
    node = await nodes(router={"admin_key": ADMIN_KEY}, **TWO_GPUS)
    await node.register("m", memory_gib=4)
    refused = set()

    async def forward(request):
        path = request.raw_path.removeprefix("/pool")
        if request.path in refused or node.process.poll() is not None:
            return web.Response(status=502)
        headers = {name: request.headers[name] for name in ("Authorization",) if name in request.headers}
        reply = await node.call(request.method, path, headers=headers, data=await request.read())
        return web.Response(
            body=reply.body, status=reply.status, headers={"Content-Type": reply.headers["Content-Type"]}
        )

    (proxy := web.Application()).router.add_route("*", "/pool/{rest:.*}", forward)
    base = str((await aiohttp_server(proxy)).make_url("/pool/"))
    page = await visit(node, "#models/m", base=base)
    await fill(page, Admin_key="wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("That is not the admin key.")).to_be_visible()
    assert await serious_faults(page) == []
    await fill(page, Admin_key=ADMIN_KEY)
    await page.keyboard.press("Enter")
    await expect(region(page, "How to call it")).to_contain_text(f"{base}v1/chat/completions")

    refused.add("/pool/admin/keys")
    await open_tab(page, "Keys")
    await expect(page.locator("#connection")).to_have_text("Not live")
    refused.clear()
    await node.post("/admin/keys", {"name": "made-elsewhere"})
    await expect(row(page, "made-elsewhere")).to_be_visible()
    await expect(page.locator("#connection")).to_have_text("Live")

    await button(page, "New key").click()
    await fill(page, Name="half-typed")
    await node.exit(signal.SIGUSR2)
    banner = page.get_by_role("dialog").get_by_text("This is the pool as of")
    await expect(banner).to_be_visible()
    await node.start()
    await expect(banner).to_be_hidden()
    await page.keyboard.type("!")
    await expect(page.get_by_label("Name")).to_have_value("half-typed!")
    await page.keyboard.press("Escape")

    await button(page, "Sign out").click()
    await expect(page.get_by_label("Admin key")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_live_updates_leave_focus_selection_and_scrolling_alone(nodes, visit):
    node = await nodes(**TWO_GPUS)
    await node.register("m", memory_gib=4)
    for number in range(40):
        await node.register(f"idle-{number}", min_replicas=0, wait=False)
    page = await visit(node)
    await button(page, "Sleep m").focus()
    await model_row(page, "m").get_by_text("node-1 GPU").select_text()
    place, selected = await button(page, "Sleep m").bounding_box(), await page.evaluate("String(getSelection())")
    await node.admin("m", "sleep")
    await node.register("a-new-first-row", min_replicas=0, wait=False)
    await expect(model_row(page, "m")).to_contain_text("Sleep 1")
    await expect(model_row(page, "a-new-first-row")).to_be_attached()
    await expect(button(page, "Sleep m")).to_be_focused()
    assert await button(page, "Sleep m").bounding_box() == pytest.approx(place, abs=1)
    assert await page.evaluate("String(getSelection())") == selected != ""


async def test_every_file_is_served_from_a_zip_under_a_strict_policy(nodes, tmp_path):
    with zipfile.ZipFile(tmp_path / "poold.zip", "w") as archive:
        for path in (ROOT / "poold").rglob("*"):
            if "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(ROOT))
    node = await nodes(
        role="router,manager",
        router={"admin_key": ADMIN_KEY},
        env={"PYTHONPATH": str(tmp_path / "poold.zip")},
    )
    for path in (static := ROOT / "poold/dashboard/static").rglob("*.*"):
        assert (await node.get(f"/dashboard/{path.relative_to(static)}")).body == path.read_bytes()
    index = await node.get("/")
    assert index.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert (await node.get("/", headers={"If-None-Match": index.headers["ETag"]})).status == 304
    assert (await node.get("/dashboard/..%2Froutes.py")).error == (404, "not_found")
    for path in ("/admin/overview", "/admin/history", "/admin/pool", "/admin/requests", "/admin/batches"):
        assert (await node.get(path, headers={})).error == (401, "invalid_api_key")

"""The dashboard in headless Chromium, against real daemons."""

import asyncio
import re
import signal
import zipfile

import pytest
from playwright.async_api import expect

from tests.support.pool import ROOT

ADMIN_KEY = "admin-key-for-tests"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TWO_GPUS = {"worker": {"simulated_gpus": [24, 24]}, "sleep": {"min_awake_s": 0}}


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def model_row(page, alias):
    return page.get_by_role("row", name=alias, exact=True)


def gpu_bar(page, name):
    return page.get_by_role("group", name=name).get_by_role("img")


async def open_tab(page, name):
    await page.get_by_role("navigation").get_by_role("link", name=name).click()


@pytest.mark.slow
async def test_an_operator_signs_in_adds_a_model_and_moves_it_about(nodes, visit):
    node = await nodes("gpu-1", router={"admin_key": ADMIN_KEY}, **TWO_GPUS)
    page = await visit(node)
    await page.get_by_label("Admin key").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("That is not the admin key.")).to_be_visible()
    await page.get_by_label("Admin key").fill(ADMIN_KEY)
    await page.keyboard.press("Enter")

    await button(page, "Add model").click()
    plan = page.get_by_role("status", name="Plan")
    await page.get_by_label("Alias").fill("org/m:v1")
    await page.get_by_label("Fake engine").check()
    await page.get_by_label("GiB on each GPU").fill("90")
    await expect(plan).to_contain_text(
        (await node.post("/admin/models/plan", {"alias": "org/m:v1", "fake": True, "memory_gib": 90}))["reason"]
    )
    await page.get_by_label("GiB on each GPU").fill("12")
    await page.get_by_text("More fields").click()
    await page.get_by_label("Any other fields").fill('{"capacty": 1}')
    await expect(plan).to_contain_text("Did you mean 'capacity'?")
    await page.get_by_label("Any other fields").fill('{"capacity": 1}')
    await button(page, "gpu-1 GPU 1").click()
    await expect(plan).to_contain_text("would go to gpu-1 GPU 1")
    assert (await node.get("/admin/models"))["models"] == []
    await button(page, "Add").click()
    model = await node.running("org/m:v1")
    assert (model["gpu_id"], model["memory_gib"], model["capacity"]) == ("1", 12, 1)

    bar, row = gpu_bar(page, "gpu-1 GPU 1"), model_row(page, "org/m:v1")
    await expect(bar).to_have_accessible_name("org/m:v1: awake, 12 GiB")
    whole, part = await bar.bounding_box(), await bar.locator(".awake").bounding_box()
    assert part["width"] == pytest.approx(whole["width"] / 2, abs=1)
    await button(page, "Sleep org/m:v1").click()
    await expect(bar).to_have_accessible_name(re.compile(r"org/m:v1: sleep 1, 1\.\d GiB"))
    await button(page, "Wake org/m:v1").click()
    await expect(row).to_contain_text("Awake")

    held = await node.stream("org/m:v1", fake={"hold_after": 1})
    queued = [asyncio.create_task(node.chat("org/m:v1")) for _ in range(3)]
    await expect(row).to_contain_text("1 running")
    await expect(row.get_by_role("img", name="Queue: at most 3 ")).to_be_attached()
    await node.release("org/m:v1")
    await asyncio.gather(held.rest(), *queued)
    await expect(row.get_by_role("img", name=re.compile(r"First token: at most [1-9]"))).to_be_attached()

    await button(page, "Drain gpu-1").click()
    await button(page.get_by_role("dialog"), "Drain").click()
    await expect(page.get_by_text("These cannot move: org/m:v1.")).to_be_visible()
    assert (await node.get("/admin/workers"))["workers"][0]["status"] == "DRAINING"
    await button(page, "Undrain gpu-1").click()

    await button(page, "org/m:v1").click()
    await button(page, "Delete org/m:v1").click()
    await button(page, "Cancel").click()
    assert (await node.model("org/m:v1"))["status"] == "RUNNING"
    await button(page, "Delete org/m:v1").click()
    await button(page, "Delete").click()
    await expect(page.get_by_text("There are no models yet.")).to_be_visible()
    await expect(page.get_by_role("dialog")).to_have_count(0)

    await button(page, "Sign out").click()
    await expect(page.get_by_label("Admin key")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


@pytest.mark.slow
async def test_keys_chat_usage_logs_and_events_show_markup_as_text(nodes, visit):
    node = await nodes(worker={"labels": {"rack": MARKUP}, "crash_limit": 1})
    await node.register("chat", fake_response=MARKUP)
    await node.register("constructor", args=["--fake-fail-start", f"RuntimeError: {MARKUP}"], wait=False)
    page = await visit(node)

    async def shows_markup_as_text(where):
        await expect(where).to_contain_text(MARKUP)
        await expect(page.locator("main img, dialog img").or_(page.locator("b", has_text="bold"))).to_have_count(0)

    await shows_markup_as_text(page.get_by_role("region", name="GPUs"))
    await shows_markup_as_text(model_row(page, "constructor"))
    await button(page, "constructor").click()
    await shows_markup_as_text(page.locator("dialog pre"))
    await page.get_by_role("dialog").get_by_role("link", name="Logs").click()
    failures = page.get_by_role("log").locator("div", has_text=re.compile(r"^\S+ \S+ RuntimeError"))
    await shows_markup_as_text(failures)
    await node.post("/admin/models/load", {"model_id": "constructor"})
    await expect(failures).to_have_count(2)

    await open_tab(page, "Events")
    await page.get_by_label("Only trouble").check()
    await shows_markup_as_text(page.get_by_role("listitem").first)
    await expect(page.get_by_text("started chat")).to_have_count(0)

    await open_tab(page, "Keys")
    await button(page, "New key").click()
    await page.get_by_label("Name").fill("team a")
    await button(page, "Create").click()
    await expect(page.get_by_role("dialog")).to_contain_text("name must be a name")
    await page.get_by_label("Name").fill("team/a")
    await page.get_by_label("Models").fill("chat")
    await page.get_by_label("Requests a minute").fill("60")
    await button(page, "Create").click()
    key = await page.get_by_label("The new key").input_value()
    await button(page, "Done").click()
    await expect(page.get_by_role("row", name="team/a")).to_contain_text(f"{key[-4:]}chat60")

    await open_tab(page, "Chat")
    await page.get_by_label("Message").fill(MARKUP)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("log")).to_contain_text("An API key is needed.")
    await page.get_by_label("API key").fill(key)
    for turn in (1, 2):
        await button(page, "Send").click()
        await expect(page.get_by_text("first token after")).to_have_count(turn)
        await page.get_by_label("Message").fill("Again")
    await shows_markup_as_text(page.locator(".turn").last)
    sent = (await node.engine("chat"))["last"]["body"]["messages"]
    assert [each["content"] for each in sent] == [MARKUP, MARKUP, "Again"]

    await open_tab(page, "Usage")
    await expect(page.get_by_role("row", name="team/a").get_by_role("cell").nth(2)).to_have_text("2")
    await open_tab(page, "Keys")
    await button(page, "Revoke team/a").click()
    await button(page, "Revoke").click()
    await expect(page.get_by_text("No keys have been made.")).to_be_visible()
    assert (await node.chat("chat", headers={"x-api-key": key})).status == 401


@pytest.mark.slow
async def test_keyboard_themes_a_narrow_screen_and_an_outage(nodes, visit):
    long_name = "an-organisation/" + "a-very-long-name" * 5
    node = await nodes(**TWO_GPUS)
    await node.register(long_name, memory_gib=18)
    # No simulated GPU has other programs on it, so a scripted worker reports some.
    device = {"total_bytes": 80 << 30, "foreign_bytes": 20 << 30}
    other = {"worker_id": "other", "worker_url": node.url("worker"), "gpu_info": [device]}
    assert (await node.post("/workers/register", other, role="manager")).status == 200
    page = await visit(node, viewport={"width": 360, "height": 700}, color_scheme="dark")
    await expect(gpu_bar(page, "other GPU 0")).to_have_accessible_name(re.compile("Other programs.* 20 GiB"))

    await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 19, 22)")
    await button(page, "Light theme").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(244, 246, 247)")

    await expect(model_row(page, long_name)).to_be_visible()
    for key in ("/", "Tab", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    # The row has been drawn anew several times by now.
    await expect(button(page, f"Wake {long_name}")).to_be_focused()
    await page.keyboard.press("Shift+Tab")
    await page.keyboard.press("Enter")
    assert await page.get_by_role("dialog").evaluate("box => box.scrollWidth <= box.clientWidth")
    await page.keyboard.press("Escape")
    await expect(button(page, long_name)).to_be_focused()
    await node.chat(long_name)
    for key, title in reversed(list(enumerate(("Models", "Events", "Logs", "Usage", "API keys", "Chat"), 1))):
        await page.keyboard.press(str(key))
        await expect(page.get_by_role("region", name=title, exact=True)).to_contain_text(
            "No keys" if title == "API keys" else long_name
        )
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, title

    await node.exit(signal.SIGUSR2)
    await expect(page.get_by_role("alert")).to_contain_text("The router does not answer.")
    await expect(model_row(page, long_name)).to_be_visible()
    await node.start()
    await expect(page.get_by_text(f"adopted {long_name}")).to_be_visible()
    await expect(page.get_by_role("alert")).to_be_hidden()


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
    for path in (ROOT / "poold/dashboard/static").iterdir():
        assert (await node.get(f"/dashboard/{path.name}")).body == path.read_bytes()
    index = await node.get("/")
    assert index.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert (await node.get("/", headers={"If-None-Match": index.headers["ETag"]})).status == 304
    assert (await node.get("/dashboard/..%2Froutes.py")).error == (404, "not_found")
    for path in ("/admin/overview", "/admin/history"):
        assert (await node.get(path, headers={})).error == (401, "invalid_api_key")


async def test_the_page_warns_of_names_that_do_not_exist(nodes, visit):
    node = await nodes()
    await node.register("coder")
    await node.call("PUT", "/admin/splits/only", {"targets": {"coder": 1}})
    page = await visit(node)
    await open_tab(page, "Keys")
    await button(page, "New key").click()
    await page.get_by_label("Name").fill("intern")
    await page.get_by_label("Models").fill("Coder")
    await page.get_by_label("Expires").fill("2020-01-01")
    await button(page, "Create").click()
    await expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Did you mean 'coder'.*lies in the past"))
    await button(page, "Done").click()

    await open_tab(page, "Overview")
    await button(model_row(page, "coder"), "coder").click()
    await button(page, "Delete coder").click()
    await button(page.get_by_role("dialog"), "Delete").click()
    await expect(page.get_by_text("The split 'only' has no target that can serve")).to_be_visible()

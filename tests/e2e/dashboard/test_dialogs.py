"""What holds for every dialog and table: plans, Enter, errors, outages, rivals, long texts and phones."""

import re
import shlex
import signal
import sys

import pytest
from playwright.async_api import expect

from poold.wire.joining.messages import JoinToken
from tests.e2e.dashboard.browser import (
    PHONE,
    TWO_GPUS,
    button,
    fill,
    model_row,
    off_the_screen,
    open_tab,
    plan_of,
    region,
    row,
    toast,
)
from tests.support.stand_ins import any_server

pytestmark = pytest.mark.slow


def error_of(page):
    return page.get_by_role("dialog").locator(".outcome .bad")


async def test_a_form_outlasts_an_outage_drops_old_errors_and_takes_enter_at_once(nodes, visit):
    node = await nodes(**TWO_GPUS)
    await node.register("m", memory_gib=4)
    page = await visit(node, "#models/m")
    await button(page, "Edit").click()
    await page.get_by_label("Context length").press("Enter")
    await expect(error_of(page)).to_contain_text("Change a field")
    await fill(page, Context_length="many")
    await page.keyboard.press("Enter")
    await expect(error_of(page)).to_contain_text("max_model_len")

    await node.exit(signal.SIGUSR2)
    await fill(page, Context_length=4096)
    await expect(error_of(page)).to_have_count(0)
    await expect(plan_of(page)).to_contain_text("does not answer")
    await page.keyboard.press("Enter")
    await expect(error_of(page)).to_contain_text("does not answer")
    await node.start()
    await expect(error_of(page)).to_have_count(0)
    await expect(plan_of(page)).to_contain_text("m would go to node-1 GPU 1")

    await fill(page, Context_length=2048)
    await page.keyboard.press("Enter")
    await expect(toast(page, "m is awake.", "good")).to_be_visible()
    model = await node.model_when("m", lambda model: len(model["instances"]) == 1)
    assert (model["max_model_len"], model["max_replicas"], model["instances"][0]["gpu_id"]) == (2048, None, "1")

    await open_tab(page, "Overview")
    await button(page, "Add model").click()
    await page.get_by_text("More fields").click()
    await expect(page.get_by_label("Tool parser")).to_be_visible()
    await page.get_by_label("Fake engine").check()
    await fill(page, Model="/weights/tiny.gguf")
    for refused in ("Tool parser", "Revision"):
        await expect(page.get_by_label(refused)).to_be_hidden()
    await fill(page, Model="")
    await page.get_by_label("Fake engine").uncheck()
    await page.get_by_role("combobox", name="Engine").select_option("command")
    argv = [sys.executable, any_server.__file__, "{port}"]
    for typed, why in {
        "serve 'a b": "a quote is not closed",
        "A=1 serve": "Environment",
        "a | b": "| needs a shell",
        "serve --port=${PORT}": "--port=${PORT} needs a shell",
        "serve # a remark": "# needs a shell",
        "serve --name “a b”": "a typeset quote",
    }.items():
        await fill(page, Command=typed)
        await expect(plan_of(page)).to_contain_text(why)
    await fill(page, Alias="server", GiB_on_each_GPU=0, Command=f'{shlex.join(argv[:2])} \\\n  "{{port}}"')
    await page.keyboard.press("Control+Enter")
    assert (await node.running("server"))["command"] == argv


async def test_a_rival_is_noticed_in_any_dialog_and_both_edits_are_kept(nodes, visit):
    node = await nodes()
    await node.call("PUT", "/admin/teams/t", {"rpm": 10})
    page = await visit(node, "#keys")
    await button(page, "Edit team t").click()
    await page.get_by_label("Requests a minute").fill("20")
    await node.call("PUT", "/admin/teams/t", {"rpm": 10, "tpm": 500})
    await button(page, "Take their changes, and keep mine").click()
    await button(page, "Save").click()
    await expect(toast(page, "The team t is saved.", "good")).to_be_visible()
    (team,) = (await node.get("/admin/teams"))["teams"]
    assert (team["rpm"], team["tpm"]) == (20, 500)

    await expect(row(region(page, "Teams"), "500")).to_be_visible()
    await button(page, "Edit team t").click()
    await node.call("DELETE", "/admin/teams/t")
    await expect(page.get_by_text("t has been deleted.")).to_be_visible()


async def test_a_drains_plan_follows_the_pool_and_a_canary_and_an_invite_are_made(nodes, visit):
    node = await nodes(worker={"simulated_gpus": [24, 24]}, router={"admin_key": "admin-key-for-tests"})
    await node.register("blocker", memory_gib=20, always_on=True, gpu_id=1)
    for alias in "ab":
        await node.register(alias, memory_gib=9, always_on=True)
    page = await visit(node)
    await fill(page, Admin_key="admin-key-for-tests")
    await page.keyboard.press("Enter")
    await button(page, "Lend GPUs of node-1").click()
    await page.get_by_role("checkbox", name="GPU 0").check()
    await expect(plan_of(page)).to_contain_text("2 models cannot move")
    await node.call("PATCH", "/admin/models/blocker", {"memory_gib": 10})
    await expect(plan_of(page)).to_contain_text(re.compile("1 model cannot move.*b .*a goes to node-1 GPU 1"))
    await expect(plan_of(page).locator(".good")).to_have_count(0)
    await page.keyboard.press("Escape")

    await model_row(page, "a").get_by_role("link").click()
    await button(page, "Start a canary of a").click()
    await page.get_by_text("More fields").click()
    await fill(page, Percent_of_the_sessions=20, Fake_response="new")
    await page.keyboard.press("Enter")
    await expect(region(page, "Canary")).to_contain_text(re.compile("20% of the sessions.*fake_response new"))

    await open_tab(page, "Overview")
    await button(page, "Invite a host").click()
    await button(page, "Invite").click()
    command = await page.get_by_role("dialog", name="The invitation").locator("pre").text_content()
    assert JoinToken.decode(command.removeprefix("sudo poold join ")).managers


async def test_a_long_error_and_many_models_leave_a_phone_usable(nodes, visit):
    node = await nodes(**TWO_GPUS)
    labels = {"rack": "far-away " * 80 + "THE-END"}
    await node.register("astray", labels=labels, wait=False)
    await node.register("m", memory_gib=4)
    for number in range(30):
        await node.register(f"idle-{number}", min_replicas=0, wait=False)
    page = await visit(node, viewport=PHONE)
    reason = model_row(page, "astray").locator(".why")
    assert (await reason.bounding_box())["width"] > 300
    assert (await region(page, "GPUs").bounding_box())["y"] < 3000
    await button(page, "GPUs").click()
    await expect(region(page, "GPUs")).to_be_in_viewport()
    wake, sleep = [await button(page, f"{verb} astray").bounding_box() for verb in ("Wake", "Sleep")]
    assert sleep["x"] - wake["x"] - wake["width"] >= 7 and wake["height"] >= 36

    await model_row(page, "astray").get_by_role("link").click()
    fold = region(page, "astray").locator("details")
    assert (await fold.bounding_box())["height"] < 120
    await fold.click()
    assert (await fold.bounding_box())["height"] > 300 and await off_the_screen(page) == []

    await node.call("PATCH", "/admin/models/m", {"description": labels["rack"]})
    await page.goto(f"{node.url()}/#models/m")
    await expect(region(page, "History").locator("details")).to_be_visible()
    for width in (390, 800, 1280):
        await page.set_viewport_size({"width": width, "height": 800})
        assert (await off_the_screen(page), await page.evaluate(_BROKEN_WORDS)) == ([], []), width


_BROKEN_WORDS = """() => [...document.querySelectorAll("td, td *")]
    .flatMap((each) => [...each.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE))
    .flatMap((node) => [...node.data.matchAll(/[A-Za-z0-9]{2,20}/g)].filter((word) => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return new Set([...range.getClientRects()].map((box) => box.top)).size > 1;
    }).map(String))"""

"""Hosts, splits, batches and weights in the dashboard."""

import json
import re
import signal

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import (
    MARKUP,
    PHONE,
    button,
    confirm,
    fill,
    model_row,
    open_tab,
    plan_of,
    region,
    row,
    says_why_not,
    toast,
)
from tests.support.stand_ins.batch_files import Batch, line, lines

pytestmark = pytest.mark.slow


async def test_drains_lent_gpus_and_a_killed_worker(nodes, visit):
    head, worker = await nodes.cluster(1, worker={"simulated_gpus": [24, 24, 24], "labels": {"rack": MARKUP}})
    await head.register("m", memory_gib=4)
    page = await visit(head, viewport=PHONE)
    host = page.get_by_role("article", name="w1")
    await expect(host).to_contain_text(MARKUP)
    await says_why_not(page, "Forget w1", "is still running")

    await button(page, "Drain w1").click()
    await expect(plan_of(page).locator(".warn")).to_contain_text("1 model cannot move")
    assert (await head.get("/admin/workers"))["workers"][0]["status"] == "ACTIVE"
    for name in ("GPU 1", "GPU 2"):
        await page.get_by_role("checkbox", name=name).check()
    await expect(plan_of(page)).to_contain_text("nothing moves")
    await page.get_by_role("combobox", name="For").select_option("4 hours")
    await button(page, "Drain").click()
    await expect(page.get_by_role("group", name="w1 GPU 2")).to_contain_text("lent until")
    await button(page, "Undrain w1").click()
    await page.get_by_role("checkbox", name="GPU 2").check()
    await button(page, "Undrain").click()
    await expect(toast(page, "w1 uses GPU 2 again", "good")).to_be_visible()
    assert list((await head.get("/admin/workers"))["workers"][0]["lent_gpus"]) == ["1"]

    await confirm(page, "Drain w1")
    await expect(toast(page, "These cannot move: m.", "warn")).to_be_visible()
    await button(page, "Undrain w1").click()
    await expect(host).to_contain_text("active")

    await worker.exit(signal.SIGKILL)
    await expect(host).to_contain_text("unreachable")
    await expect(model_row(page, "m")).to_contain_text("Unreachable")
    await expect(region(page, "Models awake")).to_contain_text("0 of 11 unreachable")
    assert await head.events("worker_lost") == []
    await worker.start()
    await expect(model_row(page, "m")).to_contain_text("Awake")


async def test_a_drain_of_forty_models_is_told_in_a_few_lines(nodes, visit):
    node = await nodes()
    for number in range(40):
        await node.register(f"service-{number}", fake=False, engine="remote", url=f"{node.url()}/v1", wait=False)
    page = await visit(node, viewport=PHONE)
    await button(page, "Drain node-1").click()
    await expect(plan_of(page)).to_contain_text("40 models cannot move")
    await expect(button(page, "Drain")).to_be_in_viewport()
    await button(page, "Drain").click()
    message = toast(page, "and 35 more", "warn")
    await expect(message).to_be_in_viewport(ratio=1)


async def test_splits_and_batches(nodes, visit):
    filed = {"filed": {"targets": {"old": 1}}}
    node = await nodes(models={"old": {"fake": True, "fake_response": MARKUP}}, splits=filed)
    await node.register("new", min_replicas=0, wait=False)
    page = await visit(node, "#splits")
    await says_why_not(page, "Delete filed", f"defined in {node.config_file}")
    await button(page, "New split").click()
    await fill(page, Name="canary", Weight_1=9)
    for place, alias in enumerate(("old", "new"), 1):
        await page.get_by_role("combobox", name=f"Model {place}").select_option(alias)
    await button(page, "Create").click()
    await expect(row(page, "canary")).to_contain_text(re.compile("old90%.*new10%"))
    await button(page, "Edit canary").click()
    await fill(page, Weight_2=27)
    await button(page, "Save").click()
    await expect(row(page, "canary")).to_contain_text(re.compile("old25%.*new75%"))
    await button(page, "Edit canary").click()
    await node.call("PUT", "/admin/splits/canary", {"targets": {"old": 1}})
    await button(page, "Save").click()
    await expect(page.get_by_text("has been changed meanwhile")).to_be_visible()
    await page.keyboard.press("Escape")
    await confirm(page, "Delete canary")
    await expect(row(page, "canary")).to_have_count(0)

    # The pool has no admin key, and its operator sees another key's batch all the same.
    headers = {"x-api-key": (await node.post("/admin/keys", {"name": "k"}))["key"]}
    content = lines(2, "old", max_tokens=50) + line("bad", "old", fake={"status": 400})
    batch = await Batch.submit(node, content + line("held", "old", fake={"hold_after": 0}), headers)
    await open_tab(page, "Batches")
    await expect(row(page, batch.id)).to_contain_text("2 of 4 done · 1 failed")
    await says_why_not(page, f"Results {batch.id}", "made when it ends")
    await confirm(page, f"Stop {batch.id}")
    await expect(row(page, batch.id)).to_contain_text("cancelled")
    await button(page, f"Results {batch.id}").click()
    await expect(row(page, "old-1")).to_contain_text(MARKUP)
    async with page.expect_download() as downloading:
        await page.get_by_role("button", name="Download").click()
    saved = (await (await downloading.value).path()).read_text().splitlines()
    assert sorted(json.loads(each)["custom_id"] for each in saved) == ["old-0", "old-1"]


async def test_weights_are_downloaded_ahead_and_removed(nodes, visit, hub, hub_host):
    node = await nodes(**hub_host())
    page = await visit(node, "#weights")
    await expect(page.get_by_text("No host holds any weights.")).to_be_visible()
    hub.may_finish.clear()
    await button(page, "Download").click()
    await fill(page, Model="org/open")
    await button(page, "Start").click()
    await expect(row(page, "org/open").filter(has_text="downloading").get_by_role("button")).to_be_disabled()
    hub.may_finish.set()
    await expect(page.get_by_text("1 set of weights, with 24 MiB")).to_be_visible()
    await confirm(page, "Remove org/open from node-1")
    await expect(page.get_by_text("No host holds any weights.")).to_be_visible()
    await confirm(page, "Prune weights")
    await expect(toast(page, "Nothing to remove.", "good")).to_be_visible()

"""Hosts and splits in the dashboard."""

import re
import signal

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import (
    MARKUP,
    PHONE,
    TWO_GPUS,
    button,
    confirm,
    fill,
    model_row,
    plan_of,
    region,
    row,
    says_why_not,
    toast,
)
from tests.support.waiting import until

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
    await button(page, "Cancel").click()
    await button(page, "Lend GPUs of w1").click()
    for name in ("GPU 1", "GPU 2"):
        await page.get_by_role("checkbox", name=name).check()
    await expect(plan_of(page)).to_contain_text("nothing moves")
    await page.get_by_role("combobox", name="For").select_option("4 hours")
    await button(page, "Lend").click()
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


async def test_a_spare_is_shown_as_one_and_counts_as_no_replica(nodes, visit):
    node = await nodes(**TWO_GPUS)
    await node.register("m", memory_gib=18)
    [place] = (await node.model("m"))["instances"][0]["allocation"]["devices"]
    await node.register("rival", memory_gib=18, gpu_id=str(place))
    await node.register("quiet", memory_gib=18, gpu_id=str(1 - place))

    async def collide():
        for alias in ("m", "rival"):
            await node.chat(alias)
        return len((await node.model("m"))["instances"]) == 2

    await until(collide)
    await node.running("m", 2)
    await node.admin("m", "sleep")
    await node.admin("m", "wake")
    page = await visit(node)
    await expect(model_row(page, "m")).to_contain_text(f"GPU {place} · 1 spareAwake")
    await expect(region(page, "Memory if all were awake")).to_contain_text("54 GiB")
    await says_why_not(page, "Wake m", "is awake already")
    await model_row(page, "m").get_by_role("link").click()
    await button(page, "Edit").click()
    await fill(page, GiB_on_each_GPU=17)
    await expect(plan_of(page)).to_contain_text("1 instance will restart.1 spare will stop.")


async def test_splits(nodes, visit):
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

"""A canary on its model's page."""

import re

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import (
    MARKUP,
    PHONE,
    TWO_GPUS,
    button,
    confirm,
    fill,
    off_the_screen,
    plan_of,
    region,
    row,
    serious_faults,
)
from tests.support.commands import poold

pytestmark = pytest.mark.slow


async def test_a_mirror_is_compared_read_and_promoted(nodes, visit):
    node = await nodes()
    await node.register("org/m", fake_response="short")
    page = await visit(node, "#models/org%2Fm")
    await expect(region(page, "Instances")).to_be_visible()
    await expect(card := region(page, "Canary")).to_be_hidden()
    await poold(node, "models", "canary", "org/m", f"fake_response={MARKUP}", "--percent", "100", "--mirror")
    await expect(row(card, "Tokens in a reply")).to_contain_text("too few requests")
    assert "org/m: A canary gets copies of 100% of the sessions." in (await poold(node, "status")).out
    for _ in range(12):
        await node.chat("org/m")
    await expect(row(card, "Tokens in a reply").locator(".badge")).to_contain_text("99.9% sure")
    await expect(row(card, "Failed")).to_contain_text("may be chance")
    await expect(card.locator("pre", has_text=MARKUP).first).to_be_visible()
    await expect(row(region(page, "Instances"), "canary")).to_have_count(1)
    assert await serious_faults(page) == []
    await page.set_viewport_size(PHONE)
    assert await off_the_screen(page) == []
    await confirm(page, "Promote org/m")
    await expect(card).to_be_hidden()
    assert (await node.model("org/m"))["fake_response"] == MARKUP


async def test_a_rollback_and_a_canary_show_a_plan_that_comes_true(nodes, visit):
    node = await nodes(**TWO_GPUS)
    await node.register("org/m", memory_gib=14, always_on=True, gpu_id=0)
    await poold(node, "models", "set", "org/m", "memory_gib=15", "--unset", "gpu_id")
    await poold(node, "models", "set", "org/m", "priority=3", f"description={'long ' * 200}")
    page = await visit(node, "#models/org%2Fm")
    await button(page, "Roll back org/m to version 2").click()
    await expect(plan_of(page)).to_contain_text(re.compile("priority 3 → 0.*Nothing will restart"))
    await expect(plan_of(page).get_by_text("Nothing will restart")).to_be_in_viewport()
    await page.keyboard.press("Escape")
    await button(page, "Roll back org/m to version 1").click()
    await expect(plan_of(page)).to_contain_text(re.compile("15 → 14 restarts.*1 instance will restart.*node-1 GPU 0"))
    await button(page, "Roll back").click()
    await node.model_when(
        "org/m", lambda model: [each["gpu_id"] for each in model["instances"] if each["pid"]] == ["0"]
    )

    await expect(row(region(page, "History"), "in effect")).to_contain_text("15 → 14")
    await button(page, "Start a canary of org/m").click()
    await fill(page, GiB_on_each_GPU=16)
    await expect(plan_of(page)).to_contain_text("A canary needs room beside the stable version.")
    await page.get_by_role("button", name="node-1 GPU 0", pressed=True).click()
    await expect(plan_of(page)).to_contain_text(re.compile("14 → 16.*The canary would go to node-1 GPU 1"))
    await button(page, "Start").click()
    await expect(row(region(page, "Instances"), "canary")).to_contain_text("GPU 1")
    await button(page, "Roll back org/m to version 2").click()
    await expect(plan_of(page)).to_contain_text("has a canary. Promote or abort that first.")

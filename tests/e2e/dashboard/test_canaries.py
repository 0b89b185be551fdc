"""A canary on its model's page."""

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import MARKUP, PHONE, confirm, off_the_screen, region, row, serious_faults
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

"""The dashboard, before what only a real engine does."""

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import button, model_row, row, toast
from tests.e2e.dashboard.chatting import answered, png, send, set_up
from tests.support.real import CHAT, EMBED, START_TIMEOUT_S, real_spec, write_thinking_model

THINKER = "thinker"
QUESTION = "Name the capital of France."


@pytest.fixture
async def page(real, visit):
    yield await visit(real)
    for alias in (THINKER, "sees", "broken"):
        await real.call("DELETE", f"/admin/models/{alias}")


async def test_a_chat_reasons_goes_on_and_leaves_out_an_image(real, page, tmp_path):
    spec = real_spec(write_thinking_model(tmp_path), "--reasoning-parser", "deepseek_r1", max_model_len=256)
    await real.register(THINKER, fake=False, wait=False, **spec)
    await real.register("sees", capabilities=["chat", "vision"], fake_response="A square.", memory_gib=0.1)
    await page.goto(f"{real.url()}/#chat/sees")
    log, model = page.get_by_role("log"), page.get_by_role("combobox", name="Model")
    await set_up(page, Temperature=0, Most_tokens=12)
    await answered(page, "Look.", png(8))
    await model.select_option(CHAT)
    await expect(page.get_by_text(f"{CHAT} does not take images. The earlier ones are left out.")).to_be_visible()
    await expect(await answered(page, QUESTION)).to_contain_text("Paris")

    await real.running(THINKER, timeout=START_TIMEOUT_S)
    await button(page, "Clear").click()
    await model.select_option(THINKER)
    await page.get_by_label("Most tokens").fill("2")
    await expect((await answered(page, QUESTION)).locator(".markdown")).to_be_empty()
    await page.get_by_label("Most tokens").fill("12")
    answer = await answered(page, "Go on.")
    await expect(answer.locator(".markdown")).to_contain_text("Paris")
    await answer.get_by_text("Reasoning").click()
    await expect(answer.get_by_text("The capital of France", exact=True)).to_be_visible()

    # This is what a text model would have said to the image.
    await real.call("PATCH", f"/admin/models/{THINKER}", {"capabilities": ["chat", "vision"]})
    await expect(button(page, "Image")).to_be_enabled()
    await send(page, "Look.", png(8))
    await expect(log).to_contain_text("is not a multimodal model")


async def test_a_failed_start_shows_its_cause_and_its_log(real, page):
    spec = real_spec("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=100_000)
    await real.register("broken", fake=False, wait=False, **spec)
    await real.model_when("broken", lambda model: model["status"] == "ERROR", START_TIMEOUT_S)
    cause = "is greater than the derived max_model_len"
    await expect(model_row(page, "broken")).to_contain_text(cause)
    await model_row(page, "broken").get_by_role("link", name="broken", exact=True).click()
    log = page.get_by_role("log")
    await expect(log.locator(".bad", has_text="Traceback").first).to_be_attached()
    await page.get_by_label("Filter lines").fill("derived")
    await expect(log).to_contain_text(cause)
    await expect(log).not_to_contain_text("Traceback")
    await expect(log).not_to_contain_text("\x1b")


async def test_weights_in_use_name_their_model_and_cannot_be_removed(real, page):
    await page.goto(f"{real.url()}/#weights")
    weights = row(page, "sentence-transformers/all-MiniLM-L6-v2")
    await expect(weights.get_by_role("cell", name=EMBED, exact=True)).to_be_visible()
    await expect(weights).to_contain_text("MiB")
    remove = weights.get_by_role("button", name="Remove")
    await expect(remove).to_be_disabled()
    await remove.press("Enter")
    await expect(toast(page, f"{EMBED} needs them.", "off")).to_be_visible()

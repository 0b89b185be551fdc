"""The dashboard's chat."""

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import MARKUP, button, fill, open_tab, says_why_not

pytestmark = pytest.mark.slow

ANSWER = f"""<think>Let me see.</think>
# Plan

Some **strong** words and {MARKUP}

![tracker](http://127.0.0.1:9/pixel.png) [bad](javascript:alert(1)) [good](https://example.com/)

| Name | Size |
|---|--:|
| a | 1 |

```python
print("<b>")
```

The end"""
PIXEL = b"GIF89a\x01\x00\x01\x00\x00\x00\x00,\x00\x00\x00\x00\x01\x00\x01\x00\x00\x02\x00;"


async def send(page, text):
    await fill(page, Message=text)
    await button(page, "Send").click()


async def test_markdown_streams_safely_and_the_chat_is_kept(nodes, visit):
    node = await nodes()
    held = {"fake": {"hold_after": 32}}
    await node.register("m", fake_response=ANSWER, capabilities=["chat", "vision"], defaults=held)
    key = (await node.post("/admin/keys", {"name": "k"}))["key"]
    page = await visit(node, "#chat")
    log = page.get_by_role("log")
    await send(page, MARKUP)
    await expect(log).to_contain_text("An API key is needed.")
    await expect(page.get_by_label("Message")).to_have_value(MARKUP)

    await page.get_by_text("Settings", exact=True).click()
    await fill(page, API_key=key, System_prompt="Be brief.", Temperature=0.2)
    await page.get_by_label("Image files").set_input_files({"name": "a.gif", "mimeType": "image/gif", "buffer": PIXEL})
    await expect(button(page, "Remove image 1")).to_be_visible()
    await button(page, "Send").click()
    await page.keyboard.type("2")
    await expect(page.get_by_label("Message")).to_have_value("2")
    await expect(log.get_by_role("columnheader", name="Name")).to_be_visible()
    await expect(log).not_to_contain_text("The end")
    sent = (await node.engine_when("m", held=1))["last"]["body"]
    system, question = sent["messages"]
    assert (sent["temperature"], system["content"], question["content"][1]["text"]) == (0.2, "Be brief.", MARKUP)
    assert question["content"][0]["image_url"]["url"].startswith("data:image/gif;base64,")

    await open_tab(page, "Events")
    await node.release("m")
    await open_tab(page, "Chat")
    await expect(log).to_contain_text("m on node-1 · first token after")
    await page.reload()
    answer = log.locator(".markdown").last
    await expect(answer).to_contain_text("The end")
    await expect(answer.locator("pre")).to_have_text('print("<b>")')
    await expect(answer.locator("strong")).to_have_text("strong")
    await expect(answer).to_contain_text(MARKUP)
    await expect(answer.locator("img, b, script")).to_have_count(0)
    await expect(answer.get_by_role("link")).to_have_text(["image: tracker", "good"])
    await expect(log.get_by_text("Let me see.")).to_be_hidden()
    await log.get_by_text("Reasoning").last.click()
    await expect(log.get_by_text("Let me see.")).to_be_visible()


async def test_a_fallback_a_full_context_a_split_and_an_embedder_are_told(nodes, visit):
    node = await nodes()
    await node.register("small", max_model_len=20, args=["--fake-reasoning"])
    await node.register("embedder", args=["--fake-task", "embed"])
    await node.register("stopped", min_replicas=0, fallbacks=["small"], wait=False)
    await node.admin("stopped", "stop")
    await node.call("PUT", "/admin/splits/either", {"targets": {"small": 1}})
    page = await visit(node, "#chat/stopped")
    log, model = page.get_by_role("log"), page.get_by_role("combobox", name="Model")
    await send(page, "Hello")
    await expect(log).to_contain_text("stopped could not serve, so its fallback small answered.")
    await expect(log).to_contain_text("the model's context or its output limit is used up")
    await expect(log.get_by_text("Reasoning")).to_be_visible()

    await button(page, "Clear").click()
    await model.select_option("either")
    await says_why_not(page, "Image", "either does not take images.")
    await send(page, "Hello")
    await expect(log).to_contain_text("small on node-1")
    await expect(log).not_to_contain_text("fallback")

    await model.select_option("embedder")
    await expect(page.get_by_text("embedder is a model for embeddings, so it cannot chat.")).to_be_visible()
    await expect(button(page, "Send")).to_be_disabled()


async def test_the_chat_opens_on_a_model_that_can_answer(nodes, visit):
    node = await nodes()
    for name in ("a-stopped", "b-serving"):
        await node.register(name, memory_gib=1)
    await node.post("/admin/models/a-stopped/stop")
    page = await visit(node, "#chat")
    await expect(page.get_by_role("combobox", name="Model")).to_have_value("b-serving")

"""The dashboard's chat."""

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import MARKUP, button, fill, open_tab, says_why_not, toast
from tests.e2e.dashboard.chatting import answered, attach, png, send, set_up
from tests.support.pool import say

pytestmark = pytest.mark.slow

ANSWER = f"""<think>Let me see.</think>
# Plan

Some **strong** words and {MARKUP}

![tracker](http://127.0.0.1:9/pixel.png) [bad](javascript:alert(1)) [good](https://example.com/)

| Name | Size |
|---|--:|
| a<br>b | 1 |

```python
print("<b>")
```

So \\(x^2\\) costs $5 or $6, as https://example.com/a_b_c says.

The end"""
VISION = {"capabilities": ["chat", "vision"]}


async def last_messages(node, alias):
    return (await node.engine(alias))["last"]["body"]["messages"]


async def test_markdown_streams_safely_and_the_chat_is_kept(nodes, visit):
    node = await nodes()
    held = {"fake": {"hold_after": 32}}
    await node.register("m", fake_response=ANSWER, defaults=held, **VISION)
    key = (await node.post("/admin/keys", {"name": "k"}))["key"]
    page = await visit(node, "#chat")
    log = page.get_by_role("log")
    await send(page, MARKUP)
    await expect(log).to_contain_text("An API key is needed.")
    await expect(page.get_by_label("Message")).to_have_value(MARKUP)

    await set_up(page, API_key=key, System_prompt="Be brief.", Temperature=0.2)
    await attach(page, png(8), "wrongly-named.gif")
    await expect(button(page, "Remove image 1")).to_be_visible()
    await button(page, "Send").click()
    await page.keyboard.type("2")
    await expect(page.get_by_label("Message")).to_have_value("2")
    await expect(log.get_by_role("columnheader", name="Name")).to_be_visible()
    await expect(log).not_to_contain_text("The end")
    sent = (await node.engine_when("m", held=1))["last"]["body"]
    system, question = sent["messages"]
    assert (sent["temperature"], system["content"], question["content"][1]["text"]) == (0.2, "Be brief.", MARKUP)
    assert question["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")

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
    await expect(answer.get_by_role("link")).to_have_text(["image: tracker", "good", "https://example.com/a_b_c"])
    await expect(answer.get_by_role("cell").first).to_have_text("a\nb", use_inner_text=True)
    await expect(answer).to_contain_text("So x2 costs $5 or $6")
    base, power = [await answer.locator(f"math {tag}").bounding_box() for tag in ("mi", "mn")]
    assert power["y"] + power["height"] < base["y"] + base["height"]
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


async def test_the_model_gets_the_questions_on_the_page_and_only_the_images_that_it_takes(nodes, visit):
    node = await nodes()
    await node.register("thinks", args=["--fake-reasoning"], defaults={"fake": {"hold_after": 2}}, **VISION)
    await node.register("text", fake_response="Yes.")
    page = await visit(node, "#chat/thinks")
    log, model = page.get_by_role("log"), page.get_by_role("combobox", name="Model")
    for content, why in ((b"A letter.", "is no PNG, JPEG, WebP or GIF image"), (png(8)[:20], "is damaged")):
        await attach(page, content)
        await expect(toast(page, f"a.png {why}.", "bad")).to_be_visible()
    await expect(button(page, "Remove image 1")).to_be_hidden()
    await send(page, "Why?", png(8))
    await expect(log.get_by_text("Reasoning…")).to_be_visible()
    await button(page, "Stop").click()
    await expect(log).to_contain_text("Stopped.")

    await model.select_option("text")
    await expect(page.get_by_text("text does not take images. The earlier ones are left out.")).to_be_visible()
    await answered(page, "go on")
    assert await last_messages(node, "text") == say("Why?\n\ngo on")

    await model.select_option("thinks")
    await expect(page.get_by_text("left out")).to_be_hidden()
    await send(page, "And now?")
    await node.engine_when("thinks", held=1)
    first, *later = await last_messages(node, "thinks")
    assert [part["type"] for part in first["content"]] == ["image_url", "text"]
    assert [each["content"] for each in later] == ["Yes.", "And now?"]


async def test_a_reload_keeps_the_chat_and_the_next_visitor_gets_none_of_it(nodes, visit):
    async def sign_in(key):
        await fill(page, Admin_key=key)
        await button(page, "Sign in").click()
        await expect(message).to_be_visible()

    async def is_fresh():
        await expect(log).to_be_empty()
        await expect(message).to_have_value("")
        assert "secret" not in await page.evaluate("JSON.stringify(sessionStorage)")

    node = await nodes(router={"admin_key": "the-admin-key"})
    await node.register("m", fake_response="One two three", defaults={"fake": {"hold_after": 2}}, **VISION)
    client, operator = [
        (await node.post("/admin/keys", body))["key"] for body in ({"name": "k"}, {"name": "o", "role": "operator"})
    ]
    page = await visit(node, "#chat")
    log, message = page.get_by_role("log"), page.get_by_label("Message")
    await sign_in("the-admin-key")
    await set_up(page, API_key=client)
    await send(page, "A secret photo", png(1450))
    await expect(log).to_contain_text("One two")
    await message.fill("A secret draft")

    await page.reload()
    await expect(log).to_contain_text("One twoStopped, since the page was reloaded.")
    await expect(log.get_by_role("img")).to_have_js_property("naturalWidth", 1450)
    await expect(message).to_have_value("A secret draft")
    await expect(page.get_by_label("API key")).to_have_value(client)

    for number in range(1, 4):
        await attach(page, png(570), f"{number}.png")
        await expect(button(page, f"Remove image {number}")).to_be_visible()
    await page.reload()
    await expect(log).to_contain_text("The browser had no room to keep 1 image over the reload.A secret photo")
    await expect(button(page, "Remove image 3")).to_be_visible()

    await button(page, "Send").click()
    await expect(log.get_by_text("One two")).to_have_count(2)
    await button(page, "Sign out").click()
    await sign_in(operator)
    await is_fresh()

    await message.fill("Another secret")
    await page.reload()
    await expect(message).to_have_value("Another secret")
    assert (await node.call("DELETE", "/admin/keys/o")).status == 200
    await sign_in("the-admin-key")
    await is_fresh()

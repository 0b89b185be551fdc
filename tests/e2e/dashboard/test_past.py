"""The timeline, recent requests, events and logs in the dashboard."""

import json
import re
import signal
import sys

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import MARKUP, open_tab, region, row
from tests.e2e.watch.planted import plant_causes

pytestmark = pytest.mark.slow


async def test_the_timeline_and_events_tell_why_and_survive_a_crash(nodes, visit):
    node = await nodes("gpu-1", worker={"simulated_gpus": [24]}, sleep={"min_awake_s": 0})
    for alias in ("first", "second"):
        await node.register(alias, memory_gib=18, args=["--fake-wake-s", "0.4"])
    await node.chat("first", "a private prompt")
    page = await visit(node, "#timeline")
    lanes, changes = page.get_by_role("group", name="gpu-1 GPU 0"), region(page, "Changes")

    async def shows_the_swap():
        told = re.compile("first: .*sleep 1 for.*waking for.*requests waited for")
        await expect(lanes.get_by_role("img", name=told)).to_be_visible()
        await expect(
            row(changes, re.compile("second.*Sleep 1.*slept second on gpu-1 GPU 0.* first")).first
        ).to_be_visible()
        await expect(row(changes, re.compile("first.*Waking.*requests wait.*woke first")).first).to_be_visible()

    await shows_the_swap()
    await lanes.get_by_role("img", name="second:").hover()
    await expect(page.locator(".readout")).to_contain_text(re.compile("second · |Point at"))
    (request,) = (await node.get("/admin/requests"))["requests"]
    assert request["wake_s"] >= 0.4 > request["queue_s"] and "private" not in json.dumps(request)
    await expect(row(region(page, "Recent requests"), "first").locator("[data-label=Wake]")).to_have_text(
        re.compile(r"\d m?s")
    )

    for number in range(110):
        await node.register(f"filler-{number}", min_replicas=0, wait=False)
        await node.call("DELETE", f"/admin/models/filler-{number}")
    await node.get("/admin/timeline")
    await node.restart(signal.SIGKILL)
    await page.reload()
    await shows_the_swap()
    await open_tab(page, "Events")
    await expect(page.get_by_role("listitem")).to_have_count(200)
    await expect(page.get_by_text("woke first")).to_have_count(0)
    await page.get_by_label("Filter events").fill("FIRST woke ")
    await expect(page.get_by_role("listitem")).to_have_text([re.compile(r"^\d{4}-\d\d-\d\d \d\d:.*woke first")])
    await page.get_by_label("Only trouble").check()
    await expect(page.get_by_text("No stored event matches.")).to_be_visible()


async def test_the_search_the_report_and_the_splits_show_what_really_happened(nodes, visit):
    node = await plant_causes(nodes)
    await node.call("PUT", "/admin/splits/trial", {"targets": {"first": 1, "second": 0}})
    await node.chat("trial")
    await node.chat("trial", fake={"status": 400})
    await node.chat(MARKUP)
    page = await visit(node, "#timeline", has_touch=True)
    requests = region(page, "Recent requests")
    await expect(row(requests, MARKUP)).to_contain_text("404")

    await page.get_by_label("Request id").fill("paused")
    await page.keyboard.press("Enter")
    await expect(requests.locator("tbody tr")).to_have_text([re.compile("a pause, as second held the GPU")])
    await expect(requests.locator("[data-label=Pause]")).to_have_text(re.compile(r"\d s"))
    await page.get_by_label("Request id").fill("queued")
    await page.keyboard.press("Enter")
    await expect(row(requests, "a queue for a slot").locator(".bar .warn")).to_be_visible()
    lane = page.get_by_role("img", name="idle:")
    await lane.tap(position={"x": (await lane.bounding_box())["width"] * 0.95, "y": 5})
    await expect(page.locator(".readout")).to_contain_text("idle · Awake")

    await open_tab(page, "Report")
    for cause in ("a cold start", "an eviction, as second", "a pause, as second", "a full queue"):
        await expect(row(region(page, "Waits"), cause)).to_be_visible()
    await expect(region(page, "Advice")).to_contain_text("poold models set idle always_on=false")

    await open_tab(page, "Splits")
    told = re.compile(r"first.*Awake2 requests \(100%\) in the last day, 1 failed.*second.*Sleep 10 requests")
    await expect(row(region(page, "Splits"), "trial")).to_contain_text(told)
    await node.call("PATCH", "/admin/models/first", {"aliases": ["other"]})
    await node.call("PUT", "/admin/splits/trial", {"targets": {"other": 1}})
    await expect(row(region(page, "Splits"), "trial")).to_contain_text(re.compile("other.*Awake2 requests"))


async def test_logs_of_a_stopped_model_are_shown_searched_and_followed(nodes, visit):
    node = await nodes(worker={"crash_limit": 1})
    script = f"import os; print('ERROR {MARKUP}', os.environ['TOKEN']); [print('line', n) for n in range(2000)]"
    command = {"engine": "command", "command": [sys.executable, "-c", script], "memory_gib": 0}
    await node.register("constructor", fake=False, env={"TOKEN": "a-secret-value"}, wait=False, **command)
    await node.model_when("constructor", lambda model: model["status"] == "ERROR")
    await node.admin("constructor", "stop")
    await node.model_when("constructor", lambda model: not model["instances"])
    page = await visit(node, "#logs")
    log, search = page.get_by_role("log"), page.get_by_label("Filter lines")
    await expect(log.get_by_text("line 1999")).to_be_in_viewport()
    await search.fill("error ***")
    await expect(log.locator(".bad")).to_contain_text([f"ERROR {MARKUP} ***"])
    await expect(log.locator("img, b")).to_have_count(0)
    await search.fill("")
    await node.post("/admin/models/load", {"model_id": "constructor"})
    again = (await node.model_when("constructor", lambda model: model["status"] == "ERROR"))["instances"][0]["id"]
    await expect(log.get_by_text(f"{again[:6]} line 1999")).to_be_in_viewport()

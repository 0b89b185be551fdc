"""Adding, editing and moving models in the dashboard."""

import asyncio
import re
import sys

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import (
    TWO_GPUS,
    button,
    confirm,
    fill,
    gpu_bar,
    model_row,
    plan_of,
    region,
    says_why_not,
    toast,
)
from tests.support.stand_ins import any_server

pytestmark = pytest.mark.slow


async def test_a_model_is_added_pinned_moved_about_and_deleted(nodes, visit):
    node = await nodes("gpu-1", **TWO_GPUS)
    page = await visit(node)
    await button(page, "Add model").click()
    await fill(page, Alias="org/m:v1", GiB_on_each_GPU=90)
    await page.get_by_label("Fake engine").check()
    too_large = await node.post("/admin/models/plan", {"alias": "org/m:v1", "fake": True, "memory_gib": 90})
    await expect(plan_of(page).locator(".warn")).to_have_text(too_large["reason"])
    await fill(page, GiB_on_each_GPU=12)
    await page.get_by_text("More fields").click()
    await page.get_by_label("Any other fields").fill('{"capacty": 1}')
    await expect(plan_of(page)).to_contain_text("Did you mean 'capacity'?")
    await page.get_by_label("Any other fields").fill("")
    await fill(page, Capacity=1)
    await button(page, "gpu-1 GPU 1").click()
    await expect(plan_of(page).locator(".good")).to_contain_text("would go to gpu-1 GPU 1")
    assert (await node.get("/admin/models"))["models"] == []
    await button(page, "Add").click()
    await expect(toast(page, "org/m:v1 is awake.", "good")).to_be_visible()
    model = await node.model("org/m:v1")
    assert (model["gpu_id"], model["memory_gib"], model["capacity"]) == ("1", 12, 1)

    bar, listed = gpu_bar(page, "gpu-1 GPU 1"), model_row(page, "org/m:v1")
    await expect(bar).to_have_accessible_name("org/m:v1: awake, 12 GiB")
    whole, part = await bar.bounding_box(), await bar.locator(".awake").bounding_box()
    assert part["width"] == pytest.approx(whole["width"] / 2, abs=1)
    held = await node.stream("org/m:v1", fake={"hold_after": 1})
    queued = [asyncio.create_task(node.chat("org/m:v1")) for _ in range(3)]
    await expect(listed).to_contain_text("1 running")
    await expect(listed.get_by_role("img", name="Queue: at most 3 ")).to_be_attached()
    await node.release("org/m:v1")
    await asyncio.gather(held.rest(), *queued)

    await listed.get_by_role("link").click()
    assert page.url.endswith("#models/org%2Fm%3Av1")
    await expect(region(page, "Sizing")).to_contain_text("12.0 GiB (0.50) on each device")
    await expect(region(page, "Sizing")).to_contain_text("Its context is 131,072 tokens.")
    await expect(
        region(page, "Waits and speed").get_by_role("img", name=re.compile("First token: at most [1-9]"))
    ).to_be_attached()
    await expect(region(page, "Recent events")).to_contain_text("started org/m:v1")
    await expect(region(page, "Logs")).to_contain_text("poold launches this engine")

    deeper = button(page, "Sleep 2 org/m:v1")
    place = await deeper.bounding_box()
    await deeper.dblclick()
    await expect(toast(page, "org/m:v1 is asleep at level 2.", "good")).to_be_visible()
    await says_why_not(page, "Sleep 2 org/m:v1", "is asleep at level 2 already")
    await expect(deeper).to_be_focused()
    assert (await deeper.bounding_box(), (await node.instance("org/m:v1"))["sleep_level"]) == (place, 2)
    await button(page, "Wake org/m:v1").click()
    await expect(region(page, "Instances")).to_contain_text("Awake")

    await confirm(page, "Unpin org/m:v1")
    await expect(toast(page, "org/m:v1 is awake.", "good")).to_be_visible()
    await says_why_not(page, "Unpin org/m:v1", "pinned to no host or GPU")
    model = await node.running("org/m:v1")
    assert (model["gpu_id"], model["pinned_worker_id"]) == (None, None)

    await node.call("PUT", "/admin/splits/only", {"targets": {"org/m:v1": 1}})
    await button(page, "Delete org/m:v1").click()
    await button(page, "Cancel").click()
    assert (await node.model("org/m:v1"))["status"] == "RUNNING"
    await confirm(page, "Delete org/m:v1")
    await expect(toast(page, "The split 'only' has no target that can serve", "warn")).to_be_visible()
    await expect(page.get_by_text("There are no models yet.")).to_be_visible()


async def test_a_start_is_reported_only_once_every_replica_is_up(nodes, visit, tmp_path):
    node, gate = await nodes(**TWO_GPUS), tmp_path / "gate"
    waits_on_gpu_1 = 'until [ "$CUDA_VISIBLE_DEVICES" = 0 ] || [ -e "$0" ]; do sleep 0.05; done; exec "$@"'
    argv = ["sh", "-c", waits_on_gpu_1, str(gate), sys.executable, any_server.__file__, "{port}"]
    page = await visit(node)
    await button(page, "Add model").click()
    await page.get_by_text("More fields").click()
    await page.get_by_role("combobox", name="Engine").select_option("command")
    await fill(page, Alias="pair", Command="\n".join(argv), GiB_on_each_GPU=8, Fewest_replicas=2)
    await button(page, "Add").click()
    await expect(model_row(page, "pair")).to_contain_text("1 of 2")
    gate.touch()
    await expect(toast(page, "pair is awake.", "good")).to_be_visible()


async def test_an_edit_shows_its_plan_notices_a_rival_and_reports_a_failure(nodes, visit):
    node = await nodes(
        models={"filed": {"fake": True, "min_replicas": 0}}, worker=TWO_GPUS["worker"] | {"crash_limit": 1}
    )
    first = await node.register("m", memory_gib=4, env={"TOKEN": "a-secret-value"}, sleep={"level1_after_s": 500})
    page = await visit(node, "#models/m")
    await button(page, "Edit").click()
    await expect(page.get_by_label("Environment")).to_have_value("TOKEN=***")
    await expect(button(page, "Save")).to_be_disabled()
    await fill(page, Most_replicas=2)
    await expect(plan_of(page)).to_contain_text(re.compile("max_replicas not set → 2.*Nothing will restart"))

    await node.call("PATCH", "/admin/models/m", {"priority": 7})
    await expect(page.get_by_text("Someone else has changed m meanwhile")).to_be_visible()
    await button(page, "Save").click()
    await expect(page.get_by_role("alert").get_by_text("it is at version 2")).to_be_visible()
    await button(page, "Take their changes, and keep mine").click()
    await button(page, "Save").click()
    await expect(toast(page, "m is changed.", "good")).to_be_visible()
    model = await node.model("m")
    assert (model["priority"], model["max_replicas"], model["sleep"]["level1_after_s"]) == (7, 2, 500)
    assert model["instances"][0]["pid"] == first["instances"][0]["pid"]

    await button(page, "Edit").click()
    await page.get_by_text("More fields").click()
    await fill(page, Flags="--fake-fail-start\nerror: unrecognized arguments")
    await expect(plan_of(page)).to_contain_text(re.compile("args .* restarts.*1 instance will restart"))
    await button(page, "Save").click()
    await expect(toast(page, "unrecognized arguments", "bad")).to_be_visible()
    await expect(region(page, "m")).to_contain_text("Version 4 of m cannot start, so version 3 serves again.")
    await expect(region(page, "History")).to_contain_text("priority 0 → 7")
    await confirm(page, "Roll back m to version 1")
    await node.model_when("m", lambda model: model["priority"] == 0)

    await page.goto(f"{node.url()}/#models/filed")
    await expect(region(page, "filed")).to_contain_text(f"defined in {node.config_file} on node-1")
    for name in ("Edit", "Delete filed"):
        await says_why_not(page, name, "Change it there")
    await page.goto(f"{node.url()}/#models/nothing%")
    await expect(page.get_by_text("There is no model nothing%.")).to_be_visible()


async def test_the_form_has_every_field_of_every_engine(nodes, visit):
    node = await nodes(**TWO_GPUS)
    page = await visit(node)
    await button(page, "Add model").click()
    spec = (await node.get("/openapi.json"))["components"]["schemas"]["ModelSpec"]["properties"]
    assert sorted(await page.locator("code.key").all_text_contents()) == sorted(spec)
    assert all(each.get("description") for each in spec.values())
    await page.get_by_text("More fields").click()
    engine = page.get_by_role("combobox", name="Engine")
    for name, own, foreign in (("llamacpp", "Layers on GPUs", "Adapters"), ("remote", "URL", "GiB on each GPU")):
        await engine.select_option(name)
        await expect(page.get_by_label(own, exact=True)).to_be_visible()
        await expect(page.get_by_label(foreign, exact=True)).to_be_hidden()
    await engine.select_option("command")
    argv = [sys.executable, any_server.__file__, "{port}"]
    await fill(page, Alias="server", Command="\n".join(argv), GiB_on_each_GPU=0, Environment="A=b=c", Output=2.5)
    await button(page, "Add").click()
    model = await node.running("server")
    assert (model["command"], model["env"], model["price"]["output"]) == (argv, {"A": "***"}, 2.5)


async def test_a_plan_warns_and_a_slow_add_does_what_its_buttons_say(nodes, visit, hub, hub_host):
    node = await nodes(**hub_host(simulated_gpus=[24, 24]))
    await node.register("taken", min_replicas=0, wait=False)
    page = await visit(node)
    await button(page, "Add model").click()
    await fill(page, Model="org/mistyped")
    await expect(plan_of(page).locator(".warn")).to_contain_text("has no model 'org/mistyped'")

    hub.may_answer.clear()
    await fill(page, Model="org/open")
    await page.keyboard.press("Enter")
    await expect(button(page, "Add")).to_have_attribute("aria-busy", "true")
    await page.keyboard.press("Enter")
    await button(page, "Cancel").click()
    await expect(toast(page, "org/open was not added.", "off")).to_be_visible()
    hub.may_answer.set()

    await button(page, "Add model").click()
    await page.get_by_label("Fake engine").check()
    await fill(page, Alias="taken", GiB_on_each_GPU=20, Fewest_replicas=5)
    await expect(plan_of(page)).to_contain_text("'taken' is already defined by the API")
    await fill(page, Alias="five")
    await expect(plan_of(page).locator(".warn")).to_contain_text("Only 2 of 5 replicas fit")
    await expect(plan_of(page).locator(".good")).to_have_count(0)
    await button(page, "Add").dblclick()
    await expect(model_row(page, "five")).to_contain_text("2 of 5 replicas")
    changes = [each["message"] for each in await node.events("model_changed")]
    assert changes == [f"{alias} was registered through the API" for alias in ("taken", "five")]


async def test_states_add_up_the_filter_finds_what_is_meant_and_outcomes_are_true(nodes, visit):
    node = await nodes("alpha", **TWO_GPUS)
    await node.register("phi", memory_gib=4, min_replicas=2, sleep={"allow_level2": False})
    await node.register("unloaded", memory_gib=4)
    await node.admin("unloaded", "sleep", {"level": 3})
    await node.register("nowhere", labels={"rack": "9"}, wait=False)
    await node.admin("nowhere", "stop")
    for number in range(37):
        await node.register(f"idle-{number}", min_replicas=0, wait=False)
    await node.post("/instances/phi/sleep", role="worker")
    page = await visit(node)
    await expect(region(page, "Models awake")).to_contain_text("1 of 401 stopped · 38 unloaded")
    await expect(model_row(page, "phi")).to_contain_text("1 of 2 awake")
    await expect(model_row(page, "idle-0")).to_contain_text("On demand")

    names = page.get_by_role("table", name="Models").get_by_role("link")
    for typed, found in (
        ("ph", ["phi"]),
        (" IDLE-36 ", ["idle-36"]),
        ("alpha", ["phi", "unloaded"]),
        ("stopped", ["nowhere"]),
    ):
        await page.get_by_label("Filter models").fill(typed)
        await expect(names).to_have_text(found)

    await button(page, "Load nowhere").click()
    await expect(toast(page, "nowhere is pending. No worker can take", "warn")).to_be_visible()
    await page.goto(f"{node.url()}/#models/phi")
    await button(page, "Sleep 2 phi").click()
    await expect(toast(page, "phi is asleep at level 1: it is not trusted", "warn")).to_be_visible()

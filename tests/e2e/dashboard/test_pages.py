"""The pages tell the truth where it is inconvenient, and the command line tells the same."""

import asyncio
import codecs
import csv
import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.async_api import expect

from poold.domain import codec
from poold.domain.access import Charge, UsageBatch
from poold.wire import operations as ops
from tests.e2e.dashboard.browser import MARKUP, button, confirm, fill, open_tab, region, row, says_why_not, toast
from tests.support.commands import poold
from tests.support.stand_ins.batch_files import Batch, line, lines

pytestmark = pytest.mark.slow


async def downloaded(page, control):
    async with page.expect_download() as downloading:
        await control.click()
    return (await (await downloading.value).path()).read_text("utf-8-sig").splitlines()


async def test_the_overview_counts_every_model_and_its_filter_finds_and_keeps_states(nodes, visit):
    node = await nodes(worker={"simulated_gpus": [80]})
    await node.register("up", memory_gib=30)
    await node.register("resting", memory_gib=8)
    await node.admin("resting", "sleep")
    await node.register("later", memory_gib=70, min_replicas=0, wait=False)
    await node.register("half", gpu_memory_utilization=0.5, min_replicas=0, wait=False)
    await node.register("off", memory_gib=9, min_replicas=0, wait=False)
    await node.admin("off", "stop")
    page = await visit(node)
    await expect(region(page, "Memory if all were awake")).to_contain_text(re.compile("148 GiB.*without stopped"))

    search, names = page.get_by_label("Filter models"), page.get_by_role("table", name="Models").get_by_role("link")
    for typed, found in {"Sleep 1": ["resting"], "awake": ["up"], "On demand": ["half", "later"]}.items():
        await search.fill(typed)
        await expect(names).to_have_text(found)
    await names.last.click()
    await expect(region(page, "Instances")).to_be_visible()
    await page.go_back()
    await expect(search).to_have_value("On demand")
    await expect(names).to_have_text(["half", "later"])


async def test_a_refused_key_and_a_refused_name_show_their_causes(nodes, visit):
    node = await nodes()
    await node.register("m", price={"input": 1e6})
    await node.call("PUT", "/admin/teams/lab", {"budget": {"cost": 0.1, "period": "week"}})
    member = await node.post("/admin/keys", {"name": "member", "team": "lab"})
    await node.post("/admin/keys", {"name": "alone"})
    await node.chat("m", headers={"x-api-key": member["key"]})
    page = await visit(node, "#keys")
    keys, spent = region(page, "API keys"), "The team 'lab' has spent its budget of 0.1 in cost a week."
    await expect(row(keys, "member")).to_contain_text(re.compile(f"refused{spent}.*Cost: 0 of 0.1 leftthe team's"))
    await expect(row(keys, "alone")).not_to_contain_text("refused")
    assert f"Refused: member. {spent}" in (await poold(node, "keys")).out

    await button(page, "New key").click()
    causes = {"café crème": "has a space", "admin": "reserved for the usage of the admin key", " ": "it is empty"}
    for name, cause in causes.items():
        await fill(page, Name=name)
        await button(page, "Create").click()
        await expect(page.get_by_role("dialog")).to_contain_text(cause)
    await button(page, "Cancel").click()
    await button(page, "New team").click()
    await fill(page, Name=" ")
    await button(page, "Create").click()
    await expect(page.get_by_role("dialog")).to_contain_text("The name is empty.")


async def test_usage_has_the_periods_of_budgets_a_range_and_no_team(nodes, visit):
    node = await nodes()
    today = datetime.now(UTC).date()
    days = [today - timedelta(back) for back in range(70)]
    rows = [
        Charge(day=str(day), key=key, team=team, model="m", requests=1)
        for day in days
        for key, team in (("member", "lab"), ("alone", None))
    ]
    batch = codec.write(UsageBatch(router="elsewhere", id="1", rows=tuple(rows)))
    assert (await node.post(ops.ADD_USAGE.path, batch, role="manager")).status == 200
    page = await visit(node, "#usage")
    requests = row(page, "alone").locator("[data-label=Requests]")
    last_month = today.replace(day=1) - timedelta(1)
    counts = {"This week": today.isoweekday(), "This month": today.day, "Last week": 7, "Last month": last_month.day}
    for period, count in (counts | {"In total": 70}).items():
        await page.get_by_label("Period").select_option(period)
        await expect(requests).to_have_text(str(count))

    await page.get_by_label("Period").select_option("From … to …")
    await fill(page, First_day=days[40], Last_day=days[50])
    await expect(page.get_by_text("The last day lies before the first.")).to_be_visible()
    await fill(page, Last_day=days[38])
    await expect(requests).to_have_text("3")
    await page.get_by_label("Only the team").select_option(label="(no team)")
    await page.reload()
    await expect(requests).to_have_text("3")
    await expect(row(page, "member")).to_have_count(0)
    saved = csv.DictReader(await downloaded(page, button(page, "Export CSV")))
    assert [(each["day"], each["key"]) for each in saved] == [(str(days[back]), "alone") for back in (40, 39, 38)]

    listed = await poold(node, "usage", "--period", "week", "--no-team", "--by", "key", "--json")
    assert [(each["key"], each["requests"]) for each in json.loads(listed.out)["usage"]] == [
        ("alone", today.isoweekday())
    ]


async def test_the_log_of_a_model_that_never_launched_has_the_reason(nodes, visit):
    node = await nodes(worker={"crash_limit": 1})
    absent = {"engine": "command", "command": ["/nowhere/server"], "memory_gib": 0}
    await node.register("absent", fake=False, wait=False, **absent)
    keyless = {"engine": "remote", "url": f"{node.url()}/v1", "api_key_env": "NO_SUCH_VARIABLE"}
    await node.register("keyless", fake=False, wait=False, **keyless)
    await node.register("nowhere", labels={"rack": "9"}, wait=False)
    await node.model_when("keyless", lambda model: model["status"] == "ERROR")
    await node.admin("keyless", "stop")
    page = await visit(node, "#logs")
    reasons = {"absent": "ERROR.*/nowhere/server", "keyless": "ERROR.*NO_SUCH_VARIABLE", "nowhere": "lacks the label"}
    for alias, reason in reasons.items():
        await page.get_by_label("Model", exact=True).select_option(alias)
        await expect(page.get_by_role("log")).to_contain_text(re.compile(reason))
    assert "NO_SUCH_VARIABLE" in (await poold(node, "logs", "keyless")).out


async def test_events_are_found_recorded_and_true(nodes, visit):
    node = await nodes(teams={"filed": {"rpm": 5}})
    await node.register("m")
    await node.register("n", min_replicas=0, wait=False)
    for verb in ("sleep", "wake", "sleep"):
        await node.admin("m", verb)
    await node.chat("m")
    await poold(node, "models", "set", "m", "fake_response=new")
    await node.call("PUT", "/admin/splits/trial", {"targets": {"m": 3, "n": 1}})
    await node.call("DELETE", "/admin/splits/trial")
    page = await visit(node, "#events")
    for typed, found in {
        "sleep": ["slept m"] * 2,
        "wakes": ["woke m .* for a request", "woke m .* on request"],
        "splits": ["split trial was deleted", "split trial was added through the API: 75% to m, 25% to n"],
        "joining": ["node-1 joined"],
        "splitting deletes": ["split trial was deleted"],
        "team": ["team filed was added in .*toml on node-1"],
        "started replace": ["started m .* to replace an earlier instance"],
    }.items():
        await page.get_by_label("Filter events").fill(typed)
        await expect(page.locator("main").get_by_role("listitem")).to_have_text(list(map(re.compile, found)))
    assert (await poold(node, "events", "--search", "sleep")).out.count("\n") == 2


async def test_a_download_has_one_row_and_is_cancelled_dismissed_or_removed(nodes, visit, hub, hub_host):
    node = await nodes(**hub_host())
    page = await visit(node, "#weights")
    nothing = page.get_by_text("No host holds any weights.")

    async def download(source):
        await button(page, "Download").click()
        await fill(page, Model=source)
        await button(page, "Start").click()

    await download("org/gated")
    await expect(row(page, "org/gated")).to_contain_text("failed")
    await button(page, "Dismiss the download of org/gated on node-1").click()
    await expect(nothing).to_be_visible()

    hub.may_finish.clear()
    await download("org/open")
    await expect(row(page, "org/open")).to_have_text([re.compile(f"downloading{hub.commit[:12]}")])
    await button(page, "Cancel download of org/open on node-1").click()
    await expect(page.get_by_role("dialog").locator("footer button")).to_have_text(["Let it run", "Cancel download"])
    await button(page, "Cancel download").click()
    await expect(row(page, "org/open")).to_have_text([re.compile("incomplete")])

    waiting = asyncio.create_task(poold(node, "weights", "pull", "org/open", code=1))
    await expect(row(page, "org/open")).to_have_text([re.compile("downloading")])
    await poold(node, "weights", "cancel", "org/open")
    assert "was cancelled" in (await waiting).err

    hub.may_finish.set()
    await download("org/open")
    await expect(page.get_by_text("24 MiB in total")).to_be_visible()
    await confirm(page, "Remove org/open from node-1")
    await expect(nothing).to_be_visible()
    await confirm(page, "Prune weights")
    await expect(toast(page, "Nothing to remove.", "good")).to_be_visible()


async def test_a_batch_is_submitted_mended_cancelled_and_downloaded(nodes, visit):
    node = await nodes()
    await node.register("m", fake_response=MARKUP)
    # The pool has no admin key, and its operator sees another key's batch all the same.
    secret = (await node.post("/admin/keys", {"name": "k"}))["key"]
    page = await visit(node)
    await open_tab(page, "Batches")

    async def submit(content):
        file = {"name": "my requests.jsonl", "mimeType": "text/plain", "buffer": content}
        await page.get_by_label("File", exact=True).set_input_files(file)
        await button(page, "Submit").click()

    await button(page, "Submit a batch").click()
    await fill(page, API_key=secret)
    await submit((line(1) + "{ broken\n" + line(3, "absent")).encode())
    await expect(page.get_by_role("dialog")).to_contain_text(re.compile("Line 2: .*JSON.*Line 3: .*absent", re.S))
    embedding = line("vector", url="/v1/embeddings", input="Hi").replace("\n", "\r\n")
    await submit(codecs.BOM_UTF8 + embedding.encode())
    await expect(toast(page, "is submitted, with 1 line.", "good")).to_be_visible()
    await expect(row(page, "/v1/embeddings")).to_contain_text("completed")
    await row(page, "Line 2").get_by_role("button", name="Errors").click()
    await expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_count(2)
    await page.keyboard.press("Escape")

    content = lines(2, max_tokens=50) + line("bad", fake={"status": 400}) + line("held", fake={"hold_after": 0})
    batch = await Batch.submit(node, content, {"x-api-key": secret})
    await expect(row(page, batch.id)).to_contain_text("3 of 4 done · 1 failed")
    await says_why_not(page, f"Results {batch.id}", "made when it ends")
    await confirm(page, f"Cancel batch {batch.id}")
    await expect(row(page, batch.id)).to_contain_text("cancelled3 of 4 done · 1 failed · 1 not run")
    shown = await poold(node, "batches", "show", batch.id, env={"POOLD_API_KEY": secret})
    assert "3 of 4, cancelled, 1 failed, 1 not run" in shown.out
    await button(page, f"Results {batch.id}").click()
    await expect(row(page, "m-1")).to_contain_text(MARKUP)
    saved = await downloaded(page, page.get_by_role("button", name="Download"))
    assert sorted(json.loads(each)["custom_id"] for each in saved) == ["m-0", "m-1"]

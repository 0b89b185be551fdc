"""Keys, teams, budgets and usage in the dashboard."""

import csv
import re

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import PHONE, button, confirm, fill, open_tab, region, row, says_why_not

pytestmark = pytest.mark.slow


async def test_keys_and_teams_are_edited_and_their_usage_leaves_as_csv(nodes, visit):
    node = await nodes()
    await node.register("coder", price={"input": 1e6, "output": 0})
    page = await visit(node, "#keys")
    await button(page, "New team").click()
    await fill(page, Name="=R&D", Budget_in_tokens=1000, Tokens_a_minute=90_000)
    await page.get_by_label("Local only").check()
    await button(page, "Create").click()
    await expect(row(page, "=R&D")).to_contain_text("Tokens: 1,000 of 1,000 left")

    await button(page, "New key").click()
    await fill(page, Name="a b", Models="Coder", Requests_a_minute=60)
    await page.get_by_label("Expires").fill("2020-01-01")
    await page.get_by_role("combobox", name="Team").select_option("=R&D")
    await button(page, "Create").click()
    await expect(page.get_by_role("dialog")).to_contain_text("name must be a name")
    await fill(page, Name="ci/a")
    await button(page, "Create").click()
    await expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Did you mean 'coder'.*lies in the past"))
    headers = {"x-api-key": await page.get_by_label("The new key").input_value()}
    await button(page, "Done").click()

    await button(page, "Edit ci/a").click()
    await fill(page, Models="coder", Budget_in_cost=500)
    await page.get_by_label("Expires").fill("")
    await button(page, "Save").click()
    keys, teams = region(page, "API keys"), region(page, "Teams")
    await expect(row(keys, "ci/a")).to_contain_text("=R&Dcoder60 requests a minutethe team's: 90,000 tokens a minute")
    used = (await node.chat("coder", headers=headers))["usage"]
    await expect(row(keys, "ci/a")).to_contain_text(f"Cost: {500 - used['prompt_tokens']} of 500 left")
    await button(page, "Edit team =R&D").click()
    await fill(page, Budget_in_tokens=900)
    await button(page, "Save").click()
    await expect(row(teams, "=R&D")).to_contain_text(f"Tokens: {900 - used['total_tokens']} of 900 left")
    await expect(row(teams, "=R&D")).to_contain_text(re.compile("90,000 tokens a minute.*local only"))
    await says_why_not(page, "Delete team =R&D", "has 1 key")

    await open_tab(page, "Usage")
    figures = ["1", *(str(used[name]) for name in ("prompt_tokens", "completion_tokens", "prompt_tokens"))]
    for name in ("=R&D", "ci/a", "coder"):
        await expect(row(page, name).locator("td.number")).to_have_text(figures)
    await expect(page.get_by_role("img", name=f"Tokens by day, at most {used['total_tokens']}")).to_be_visible()
    await page.set_viewport_size(PHONE)
    await expect(page.get_by_role("cell", name="Team =R&D", exact=True)).to_be_visible()
    await page.get_by_label("Only the key").select_option("ci/a")
    async with page.expect_download() as downloading:
        await button(page, "Export CSV").click()
    (saved,) = csv.DictReader((await (await downloading.value).path()).read_text("utf-8-sig").splitlines())
    assert (saved["key"], saved["team"], saved["requests"]) == ("ci/a", "'=R&D", "1")

    await open_tab(page, "Keys")
    await confirm(page, "Revoke ci/a")
    await expect(page.get_by_text("No keys have been made.")).to_be_visible()
    await expect(page.locator("main")).to_be_focused()
    assert (await node.chat("coder", headers=headers)).status == 401
    await confirm(page, "Delete team =R&D")
    await expect(page.get_by_text("There are no teams.")).to_be_visible()


async def test_each_role_sees_only_what_it_can_do_and_the_audit_names_it(nodes, visit):
    node = await nodes(router={"admin_key": "adm"})
    await node.register("coder")

    async def sign_in(secret):
        page = await visit(node, "#keys")
        await page.get_by_label("Admin key").fill(secret)
        await button(page, "Sign in").click()
        return page

    async def revealed():
        secret = await admin.get_by_label("The new key").input_value()
        await button(admin, "Done").click()
        return secret

    admin = await sign_in("adm")
    await button(admin, "New key").click()
    await fill(admin, Name="on-call", Networks="10.0.0.0/8")
    await admin.get_by_role("combobox", name="Role").select_option("viewer")
    await button(admin, "Create").click()
    await expect(admin.get_by_role("dialog")).to_contain_text("networks is only for the role client")
    await fill(admin, Networks="")
    await button(admin, "Create").click()
    await revealed()
    await button(admin, "Rotate on-call").click()
    await button(admin.get_by_role("dialog"), "Rotate").click()

    page = await sign_in(await revealed())
    await expect(row(page, "on-call")).to_contain_text("viewer")
    await expect(page.locator("main button")).to_have_count(0)
    await open_tab(page, "Overview")
    await expect(page.get_by_role("link", name="coder").first).to_be_visible()
    await expect(page.locator("main button")).to_have_count(0)

    await node.call("PATCH", "/admin/keys/on-call", {"role": "operator"})
    await page.goto(f"{node.url()}/#models/coder")
    await page.reload()
    await confirm(page, "Stop coder")
    await expect(page.get_by_role("button", name=re.compile("Edit|Delete|Update|Roll back"))).to_have_count(0)
    await open_tab(page, "Audit")
    await expect(row(page, "model.stop")).to_contain_text("on-call")
    await expect(row(page, "key.change")).to_contain_text("operator")

"""People in a browser, with oidc-provider-mock as the provider."""

import json
import socket
import subprocess

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard.browser import button, confirm, fill, open_tab, region, row, serious_faults
from tests.support.programs import program
from tests.support.sign_in import bearer, with_sign_in
from tests.support.stand_ins.batch_files import Batch, line
from tests.support.waiting import free_ports, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

USERS = {"ann": ["staff", "red-group"], "lee": ["staff", "red-leads"], "vic": ["oncall"], "root": ["platform"]}


@pytest.fixture
async def issuer():
    [port] = free_ports(1)
    users = (f"--user-claims={json.dumps({'sub': name, 'groups': groups})}" for name, groups in USERS.items())
    mock = program("oidc-provider-mock", "run tests/support/install-oidc-provider")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([mock, f"--port={port}", "--require-nonce=true", *users]) as process:
        try:
            await until(listens)
            # For cookies, this is another site than the pool's 127.0.0.1.
            yield f"http://localhost:{port}"
        finally:
            process.kill()


async def test_a_member_serves_themselves_and_a_lead_and_an_admin_oversee(nodes, visit, issuer):
    limits = {"member_limits": {"budget": {"tokens": 5000, "period": "day"}}}
    node = with_sign_in(nodes.make(), {"issuer": issuer, "client_id": "poold", "client_secret": "any"}, oidc=limits)
    await node.start()
    await node.register("m", args=["--fake-response=Four."])

    async def signed_in(name):
        page = await visit(node, elsewhere=issuer)
        await page.get_by_role("link", name="Sign in with your account").click()
        await button(page, name).click()
        await expect(button(page, "Sign out")).to_be_visible()
        return page

    async def runs_a_batch(page):
        await open_tab(page, "Batches")
        await button(page, "Submit a batch").click()
        file = {"name": "requests.jsonl", "mimeType": "text/plain", "buffer": line("sum").encode()}
        await page.get_by_label("File", exact=True).set_input_files(file)
        await button(page, "Submit").click()
        await page.get_by_role("button", name="Results", disabled=False).click()
        await expect(row(page, "sum")).to_contain_text("Four.")
        await page.keyboard.press("Escape")

    ann = await signed_in("ann")
    await expect(ann.get_by_role("navigation").get_by_role("link")).to_have_text(["Account", "Chat", "Batches"])
    await button(ann, "New key").click()
    await fill(ann, Name="laptop")
    await button(ann, "Create").click()
    secret = await ann.get_by_label("The new key").input_value()
    await button(ann, "Done").click()
    assert (await node.chat("m", headers=bearer(secret))).text == "Four."
    await expect(row(region(ann, "Your usage"), "ann/laptop")).to_be_visible()
    await expect(region(ann, "Your usage")).not_to_contain_text("5,000 of 5,000")
    await expect(region(ann, "Connect a client")).to_contain_text(f"OPENAI_BASE_URL={node.url()}/v1")
    assert await serious_faults(ann) == []
    await open_tab(ann, "Chat")
    await ann.get_by_label("Message").fill("Two and two?")
    await button(ann, "Send").click()
    await expect(region(ann, "Chat")).to_contain_text("Four.")
    foreign = await Batch.submit(node, line("theirs"), bearer("the-admin-key"))
    await runs_a_batch(ann)
    await expect(row(ann, foreign.id)).to_have_count(0)

    viewer = await signed_in("vic")
    await runs_a_batch(viewer)
    await expect(row(viewer, foreign.id)).to_be_visible()
    await expect(row(viewer, foreign.id).get_by_role("button")).to_have_count(0)
    await open_tab(viewer, "Chat")
    await viewer.get_by_label("Message").fill("A private draft")
    # So it is when someone else has signed in from another tab.
    await viewer.context.add_cookies(await ann.context.cookies(node.url()))
    await expect(button(viewer, "Sign out")).to_have_attribute("title", "Signed in as ann, with the role member")
    await expect(viewer.get_by_label("Message")).to_be_empty()

    lee = await signed_in("lee")
    await open_tab(lee, "Keys")
    await expect(button(lee, "New team")).to_have_count(0)
    await confirm(lee, "Revoke ann/laptop")
    await expect(row(region(lee, "API keys"), "ann/laptop")).to_have_count(0)
    await button(lee, "Sign out").click()
    await expect(lee.get_by_role("link", name="Sign in with your account")).to_be_visible()

    root = await signed_in("root")
    await open_tab(root, "People")
    await confirm(root, "Remove ann")
    await expect(ann.get_by_role("link", name="Sign in with your account")).to_be_visible()
    assert await ann.evaluate("sessionStorage.length") == 0

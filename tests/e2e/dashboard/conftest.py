import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import program


async def without_outside_files(route):
    reply = await route.fetch(max_redirects=0)
    await route.fulfill(response=reply, body=re.sub(r'<(link|script)[^>]*"https://[^>]*>', "", await reply.text()))


@pytest.fixture
async def visit():
    """`await visit(node)` opens its dashboard. A script error, policy violation or call elsewhere fails the test."""
    faults = []
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium", "install Chromium"))

        async def open_page(node, address="", *, base=None, elsewhere=None, **options):
            base = base or f"{node.url()}/"

            def on_console(message):
                # The browser also logs each refused call, which the page then shows to the user.
                if message.type == "error" and not message.text.startswith("Failed to load resource"):
                    faults.append(message.text)

            page = await browser.new_page(reduced_motion="reduce", **options)
            page.set_default_timeout(30_000)
            page.on("console", on_console)
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("request", lambda call: call.url.startswith((base, elsewhere or base)) or faults.append(call.url))
            if elsewhere:
                # That site's page has a style sheet on the internet, which is not to be fetched.
                await page.route(f"{elsewhere}/**", without_outside_files)
            await page.goto(base + address)
            return page

        yield open_page
        await browser.close()
    assert not faults

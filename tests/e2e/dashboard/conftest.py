import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import program

# The page of a sign-in provider has a style sheet on the internet.
ONLY_LOOPBACK = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"]


@pytest.fixture
async def visit():
    """`await visit(node)` opens its dashboard. A script error, policy violation or call elsewhere fails the test."""
    faults = []
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program("chromium", "install Chromium"), args=ONLY_LOOPBACK
        )

        async def open_page(node, address="", *, base=None, elsewhere=None, **options):
            base = base or f"{node.url()}/"

            def on_console(message):
                # The browser also logs each refused call, which the page then shows to the user.
                if message.type == "error" and not message.text.startswith("Failed to load resource"):
                    faults.append(message.text)

            def on_request(call):
                if not (call.url.startswith(base) or (elsewhere and elsewhere in call.url + call.frame.url)):
                    faults.append(call.url)

            page = await browser.new_page(reduced_motion="reduce", **options)
            page.set_default_timeout(30_000)
            page.on("console", on_console)
            page.on("pageerror", lambda error: faults.append(error.stack))
            page.on("request", on_request)
            await page.goto(base + address)
            return page

        yield open_page
        await browser.close()
    assert not faults

"""Finds things on the dashboard as its user does, by role and name."""

from playwright.async_api import expect

from tests.support.pool import ROOT
from tests.support.programs import missing

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TWO_GPUS = {"worker": {"simulated_gpus": [24, 24]}, "sleep": {"min_awake_s": 0}}
PHONE = {"width": 390, "height": 780}
_AXE = ROOT / "node_modules/axe-core/axe.min.js"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def row(within, name):
    return within.get_by_role("row", name=name)


def model_row(page, alias):
    return page.get_by_role("row", name=alias, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def gpu_bar(page, name):
    return page.get_by_role("group", name=name).get_by_role("img")


def plan_of(page):
    return page.get_by_role("status", name="Plan")


def toast(page, text, tone):
    return page.locator(f"#toasts .{tone}", has_text=text).last


async def open_tab(page, name):
    await page.get_by_role("navigation").get_by_role("link", name=name).click()


async def fill(within, **values):
    """Each name is a field's label, with underscores for spaces."""
    for name, value in values.items():
        await within.get_by_label(name.replace("_", " "), exact=True).fill(str(value))


async def confirm(page, name):
    await button(page, name).click()
    await page.get_by_role("dialog").locator("footer button").last.click()


async def says_why_not(page, name, why):
    await expect(button(page, name)).to_be_disabled()
    await button(page, name).press("Enter")
    await expect(toast(page, why, "off")).to_be_visible()


async def serious_faults(page):
    """What axe finds, with the elements."""
    if not _AXE.exists():
        missing("axe-core", "run `npm ci`")
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(_AXE.read_text())
    found = await page.evaluate("axe.run({resultTypes: ['violations'], preload: false})")
    serious = (each for each in found["violations"] if each["impact"] in ("serious", "critical"))
    return [(each["id"], [node["html"][:200] for node in each["nodes"][:3]]) for each in serious]


async def off_the_screen(page):
    """The controls and cells that reach past the sides of the window."""
    return await page.evaluate(
        """() => [...document.querySelectorAll("button, a, input, select, textarea, td, .note")]
            .filter((each) => !each.closest(".scrolls") && each.checkVisibility())
            .filter((each) => each.getBoundingClientRect().right > innerWidth || each.getBoundingClientRect().left < 0)
            .map((each) => each.outerHTML.slice(0, 120))"""
    )

"""Uses the dashboard's chat."""

import random
import struct
import zlib

from playwright.async_api import expect

from tests.e2e.dashboard.browser import button, fill


def png(side):
    """Noise, which takes three bytes a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + random.randbytes(3 * side) for _ in range(side))
    head = struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows, 0)) + chunk(b"IEND", b"")


async def attach(page, content, name="a.png"):
    file = {"name": name, "mimeType": f"image/{name.rpartition('.')[2]}", "buffer": content}
    await page.get_by_label("Image files").set_input_files(file)


async def send(page, text, image=None):
    if image:
        await attach(page, image)
        await expect(button(page, "Remove image 1")).to_be_visible()
    await fill(page, Message=text)
    await button(page, "Send").click()


async def set_up(page, **settings):
    await page.get_by_text("Settings", exact=True).click()
    await fill(page, **settings)


async def answered(page, text, image=None):
    """Returns the answer's element, once it is whole."""
    turns = page.get_by_role("log").locator(".turn:not(.user)")
    answer = turns.nth(await turns.count())
    await send(page, text, image)
    await expect(answer).to_contain_text("first token after")
    return answer

"""Batch files, and a client's way from an upload to the results."""

import json

import aiohttp

from tests.support.pool import say
from tests.support.waiting import until

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "cancelled", "expired")


def line(custom_id, model="m", text="Hello", url=CHAT, **fields):
    body = {"model": model, "messages": say(text), "max_tokens": 2} | fields
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}) + "\n"


def lines(count, model="m", **fields):
    return "".join(line(f"{model}-{number}", model, **fields) for number in range(count))


async def upload(node, content, headers=None, name="requests.jsonl", purpose="batch"):
    form = aiohttp.FormData({"purpose": purpose}, quote_fields=False)
    form.add_field("file", content.encode() if isinstance(content, str) else content, filename=name)
    return await node.post("/v1/files", data=form, headers=headers)


class Batch:
    def __init__(self, node, made, headers):
        self.node, self.id, self.headers = node, made["id"], headers

    @classmethod
    async def submit(cls, node, content, headers=None):
        file = await upload(node, content, headers)
        assert file.status == 200, file
        made = await node.post("/v1/batches", {"input_file_id": file["id"], "endpoint": CHAT}, headers=headers)
        assert made.status == 200, made
        return cls(node, made, headers)

    async def get(self):
        return (await self.node.get(f"/v1/batches/{self.id}", headers=self.headers)).json

    async def when(self, condition, timeout=60):
        last = None

        async def holds():
            nonlocal last
            last = await self.get()
            return "status" in last and condition(last) and last

        try:
            return await until(holds, timeout)
        except AssertionError:
            raise AssertionError(f"the batch stayed {last}") from None

    async def has_done(self, count):
        return await self.when(lambda batch: batch["request_counts"]["completed"] >= count)

    async def ended(self, timeout=60):
        return await self.when(lambda batch: batch["status"] in ENDED, timeout)

    async def results(self, timeout=60):
        """The output and the errors, each by its `custom_id`. No id may be there twice, or be missing."""
        batch, files = await self.ended(timeout), []
        for file_id in (batch["output_file_id"], batch["error_file_id"]):
            content = file_id and (await self.node.get(f"/v1/files/{file_id}/content", headers=self.headers)).body
            files.append([json.loads(each) for each in (content or b"").splitlines()])
        output, errors = ({each["custom_id"]: each for each in file} for file in files)
        counts = {"total": len(output | errors), "completed": len(files[0]), "failed": len(files[1])}
        assert batch["request_counts"] == counts and counts["total"] == sum(map(len, files)), batch
        return output, errors

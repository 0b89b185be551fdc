"""A Prometheus page, read with the official parser."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import until


class Page:
    def __init__(self, text):
        self.text = text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def find(self, name=None, **labels):
        return [each for each in self.samples if name in (None, each.name) and labels.items() <= each.labels.items()]

    def __call__(self, name, **labels):
        """The sum of the matching samples, or None if there is none."""
        found = self.find(name, **labels)
        return sum(each.value for each in found) if found else None


async def scrape(node, path="/metrics", role="router"):
    reply = await node.get(path, role=role)
    assert reply.status == 200, reply
    return Page(reply.body.decode())


async def scrape_when(node, condition, role="router"):
    async def holds():
        page = await scrape(node, role=role)
        return condition(page) and page

    return await until(holds)

"""One poold with keys for the tests that need no settings of their own. Each makes its own keys and splits."""

import asyncio
import itertools
import json

import pytest

from tests.support.pool import Node
from tests.support.waiting import until


class Key:
    def __init__(self, node, made):
        self._node = node
        self.name, self.secret = made["name"], made["key"]
        self.headers = {"Authorization": f"Bearer {self.secret}"}

    async def usage(self):
        """Requests, prompt tokens and completion tokens by model."""
        totals = {}
        for row in (await self._node.get(f"/admin/usage?key={self.name}"))["usage"]:
            counts = row["requests"], row["prompt_tokens"], row["completion_tokens"]
            totals[row["model"]] = tuple(map(sum, zip(counts, totals.get(row["model"], (0, 0, 0)), strict=True)))
        return totals


@pytest.fixture(scope="session")
def key_numbers():
    return itertools.count()


@pytest.fixture
def make_key(key_numbers):
    async def make(node, **fields):
        made = await node.post("/admin/keys", {"name": f"key-{next(key_numbers)}", **fields})
        assert made.status == 200, made
        return Key(node, made)

    return make


@pytest.fixture
def audited():
    async def first(node, **wanted):
        """Wait for a line of the audit log with these values."""
        path = node.state_dir / "audit.jsonl"

        def found():
            whole_lines = path.read_text().split("\n")[:-1] if path.exists() else ()
            return next((entry for entry in map(json.loads, whole_lines) if wanted.items() <= entry.items()), None)

        return await until(found, 20)

    return first


@pytest.fixture(scope="session")
def gateway_node(tmp_path_factory):
    node = Node(
        tmp_path_factory.mktemp("gateway"),
        router={
            "api_keys": ["key-from-the-config"],
            "admin_key": "admin-key-for-tests",
            "cors_origins": ["https://chat.example"],
        },
        models={
            "a": {"fake": True, "loras": {"a-legal": "org/legal", "a-medical": "org/medical"}},
            "b": {"fake": True},
            "narrow": {"fake": True, "capacity": 1},
        },
        splits={"declared": {"targets": {"b": 1}}},
        worker={"max_queue": 6},
    )
    node.launch()
    yield node
    asyncio.run(node.close())


@pytest.fixture
async def pool(gateway_node):
    async with gateway_node.visit(gateway_node.config["models"]):
        yield gateway_node
    assert "Traceback" not in gateway_node.log

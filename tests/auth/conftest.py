import pytest

from poold.domain.access import KeyView, hash_key
from poold.wire.access.roles import AccessRole
from tests.support.inprocess import running_here
from tests.support.pool import Node
from tests.support.sign_in import with_sign_in
from tests.support.stand_ins.provider import StandInProvider


@pytest.fixture
async def pool(tmp_path):
    """A daemon in this process. Each role has a key in the team "red", whose secret is the role's name."""
    node = Node(tmp_path, router={"admin_key": "the-admin-key"}, teams={"red": {}, "blue": {}})
    try:
        async with running_here(node) as daemon:
            node.leader = daemon._running.manager.leader
            # The API gives the roles member and lead only to people.
            keys = node.leader.registry.keys
            rows = {hash_key(role): KeyView(name=f"a-{role}", role=role, team="red") for role in AccessRole}
            await node.leader.registry.edit(lambda: [keys.change(*each) for each in rows.items()])
            await daemon._running.router.follower.sync()
            yield node
    finally:
        await node.close()


@pytest.fixture
async def company(tmp_path):
    """A daemon in this process that has sign-in, and its provider."""
    async with StandInProvider().running() as provider:
        node = with_sign_in(Node(tmp_path), provider.table)
        try:
            async with running_here(node):
                yield node, provider
        finally:
            await node.close()

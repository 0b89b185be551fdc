"""A pool with sign-in."""

from tests.support.pool import merged

GROUPS = {
    "roles": {"platform": "admin", "oncall": "viewer", "staff": "member"},
    "teams": {"red-group": "red", "blue-group": "blue"},
    "leads": {"red-leads": "red"},
}


def with_sign_in(node, table, **changes):
    tables = {
        "router": {"admin_key": "the-admin-key", "public_url": node.url()},
        "oidc": table | GROUPS,
        "teams": {"red": {}, "blue": {}},
    }
    node.config = merged(merged(node.config, tables), changes)
    return node


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


async def own_key(node, session, name="laptop", **fields):
    made = await node.post("/v1/me/keys", {"name": name, **fields}, headers=session)
    assert made.status == 200, made
    return bearer(made["key"])

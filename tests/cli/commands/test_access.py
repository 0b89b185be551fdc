"""`poold keys`, `splits` and `usage`."""

import time

from tests.support.commands import poold

MODELS = {"a": {"fake": True, "fake_response": "from a"}, "b": {"fake": True, "fake_response": "from b"}}


async def test_a_limited_key_is_made_counted_and_revoked(nodes):
    node = await nodes(models=MODELS)

    made = await poold(node, "keys", "add", "intern", "--model", "a", "--rpm", "2", "--expires", "30d")
    as_intern = {"Authorization": f"Bearer {made.out.strip()}"}

    assert (await node.chat("b", headers=as_intern)).status in (403, 404)
    replies = [await node.chat("a", headers=as_intern) for _ in range(2)]
    assert (await node.chat("a", headers=as_intern)).error == (429, "rate_limit_exceeded")
    listed = await poold(node, "keys")
    assert listed.row("intern")[2:4] == ["a", "2"] and made.out.strip() not in listed.out
    [key] = (await poold(node, "keys", "--json")).json["keys"]
    assert 29 < (key["expires_at"] - time.time()) / 86400 <= 30

    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    [row] = (await poold(node, "usage", "--by", "key", "--model", "a", "--json")).json["usage"]
    assert (row["key"], row["requests"], row["completion_tokens"]) == ("intern", 2, tokens)
    assert (await poold(node, "usage")).row("total")[-1] == str(tokens)
    assert "must be a day" in (await poold(node, "usage", "--since", "yesterday", code=2)).err

    assert "in the past" in (await poold(node, "keys", "add", "old", "--expires", "2001-01-01", code=2)).err
    assert "in the past" in (await poold(node, "keys", "add", "old", "--expires", "1000000000", code=2)).err
    assert "no model 'c'" in (await poold(node, "keys", "add", "early", "--model", "c")).err
    await poold(node, "keys", "add", "intern", code=1)
    assert "last key" not in (await poold(node, "keys", "rm", "early")).out
    assert "Revoke every key first" in (await poold(node, "keys", "open", code=2)).err
    assert "poold keys open" in (await poold(node, "keys", "rm", "intern")).out
    assert (await node.chat("a", headers=as_intern)).error == (401, "invalid_api_key")

    await node.restart()
    assert (
        (await node.chat("a")).error
        == (await node.chat("a", headers={"x-api-key": "any"})).error
        == (401, "invalid_api_key")
    )
    assert (await poold(node, "keys", "--json")).json == {"keys": []}
    await poold(node, "keys", "open")
    assert (await node.chat("a")).text
    assert (await node.chat("a", headers=as_intern)).error == (401, "invalid_api_key")


async def test_a_split_is_set_listed_and_removed(nodes):
    node = await nodes(models=MODELS)

    await poold(node, "splits", "set", "chat", "a=0", "b=5")

    assert (await node.chat("chat")).text == "from b"
    assert (await poold(node, "splits")).row("chat") == ["chat", "a", "0%,", "b", "100%"]
    assert "MODEL=WEIGHT" in (await poold(node, "splits", "set", "chat", "a:1", code=2)).err
    await poold(node, "splits", "rm", "chat")
    assert (await node.chat("chat")).status == 404

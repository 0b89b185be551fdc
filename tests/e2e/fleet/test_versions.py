"""A save that was made from an outdated copy is refused."""

from poold.cli.client import Pool
from poold.wire import operations as ops
from poold.wire.access.spending import KeyChange, TeamSave
from poold.wire.messages import ModelChange, SplitView
from tests.support.commands import poold

MODEL = {"fake": True, "min_replicas": 0}
KINDS = {
    "teams": ("PUT", "PUT", "teams/x", {}, {"rpm": 1}, {"rpm": 2}),
    "splits": ("PUT", "PUT", "splits/x", *({"targets": {"target": weight}} for weight in (1, 2, 3))),
    "keys": ("PATCH", "POST", "keys", {"name": "x"}, {"rpm": 1}, {"rpm": 2}),
    "models": ("PATCH", "POST", "models/register", {"alias": "x"} | MODEL, {"priority": 1}, {"priority": 2}),
}


async def test_no_version_of_a_name_repeats_and_only_the_last_can_be_saved_over(nodes):
    node = await nodes(router={"admin_key": "admin-key-for-tests"}, models={"target": MODEL})
    for kind, (saving, making, route, first, theirs, mine) in KINDS.items():
        path = f"/admin/{kind}/x"
        read = (await node.call(making, f"/admin/{route}", first))["version"]
        assert (await node.call(saving, path, theirs | {"version": read}))["version"] == read + 1 == 2
        stale = await node.call(saving, path, mine | {"version": read})
        assert stale.status == 409 and "changed meanwhile: it is at version 2" in stale.message, kind
        assert "exists already" in (await node.call(saving, path, mine | {"version": 0})).message
        await node.call("DELETE", path)
        assert (await node.call(saving, path, mine | {"version": 2})).status == (409 if saving == "PUT" else 404)

    await node.restart()
    for kind, (saving, making, route, first, _, mine) in KINDS.items():
        path = f"/admin/{kind}/x"
        assert (await node.call(making, f"/admin/{route}", first))["version"] == 3
        assert [(await node.call(saving, path, mine | {"version": old})).status for old in (1, 2)] == [409, 409]
        assert (await node.call(saving, path, mine))["version"] == (await node.call(saving, path, mine))["version"] == 4
        await node.call("DELETE", path)


async def test_a_command_does_not_overwrite_what_changed_after_it_read(nodes, tmp_path, monkeypatch):
    node = await nodes(router={"admin_key": "admin-key-for-tests"})
    await node.register("m", **MODEL, wait=False)
    await poold(node, "keys", "add", "k", "--cost", "1", "--period", "day")
    await poold(node, "splits", "set", "s", "m=1")
    (file := tmp_path / "wanted.toml").write_text("[splits.s]\ntargets = { m = 2 }")
    between = {
        ops.PUT_TEAM: TeamSave(name="t", rpm=5),
        ops.PUT_SPLIT: SplitView(name="s", targets={"m": 3}),
        ops.CHANGE_KEY: KeyChange(name="k", changes={"budget": {"cost": 1, "period": "week"}}),
        ops.CHANGE_MODEL: ModelChange(alias="m", changes={"labels": {"theirs": "1"}}),
    }
    call = Pool.call

    async def after_another_admin(pool, operation, request):
        if operation in between:
            await call(pool, operation, between.pop(operation))
        return await call(pool, operation, request)

    monkeypatch.setattr(Pool, "call", after_another_admin)
    for command in ("teams set t --tpm 9", f"apply {file}", "keys set k --cost 2", "models set m labels.mine=1"):
        said = " ".join((await poold(node, *command.split(), code=1)).err.split())
        assert "changed meanwhile" in said or "exists already" in said
    assert not between

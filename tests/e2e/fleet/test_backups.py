"""A manager comes back on another host."""

import os
import signal
import stat
from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.support.commands import poold
from tests.support.etcd import EtcdCluster
from tests.support.sign_in import bearer
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
async def test_a_backup_restores_the_pool_at_another_address_and_revoked_keys_stay_revoked(nodes, tmp_path, store):
    async with AsyncExitStack() as stack:
        etcd = await stack.enter_async_context(EtcdCluster(tmp_path, 1)) if store == "etcd" else None

        def head(name):
            manager = {"etcd": etcd.endpoints, "etcd_prefix": f"/{name}"} if etcd else {}
            tables = {"cluster": {"token": nodes.TOKEN}, "router": {"admin_key": "adm"}, "manager": manager}
            return nodes.make(name, role="router,manager", **tables)

        old, new = await head("old").start(), head("new")
        joining = {"token": nodes.TOKEN, "managers": [old.url("manager"), new.url("manager")]}
        host = await nodes(role="router,worker", cluster=joining, router={"admin_key": "adm"})
        pid = (await old.register("m"))["instances"][0]["pid"]
        keys = {
            name: bearer((await old.post("/admin/keys", {"name": name}))["key"]) for name in ("kept", "gone", "turned")
        }
        assert (await old.chat("m", headers=keys["kept"])).text
        usage, content = (await old.get("/admin/usage")).json, os.urandom(1_100_000).hex().encode()
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", content, filename="in.jsonl")
        upload = (await old.post("/v1/files", headers=keys["kept"], data=form))["id"]

        await poold(old, "backup", file := tmp_path / "pool.zip")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        await old.call("DELETE", "/admin/keys/gone")
        await host.post("/admin/keys/turned/rotate")
        assert "another poold" in (await poold(old, "restore", file, code=2)).err
        await old.exit(signal.SIGTERM)

        new.write_config()
        damaged = bytearray(file.read_bytes())
        damaged[len(damaged) // 2] ^= 1
        for wrong in (damaged, damaged[:-100], b""):
            (tmp_path / "wrong").write_bytes(wrong)
            assert "is damaged" in (await poold(new, "restore", tmp_path / "wrong", code=2)).err
        assert "earlier store" not in (await poold(new, "restore", file)).out
        assert "earlier store" in (await poold(new, "restore", file)).out
        await new.start()

        async def knows_of_the_revocations():
            return [(await new.get("/v1/me", headers=each)).status for each in keys.values()] == [200, 401, 401]

        await until(knows_of_the_revocations)
        assert (await new.running("m"))["instances"][0]["pid"] == pid
        assert (await new.get("/admin/usage")).json == usage
        assert (await new.get(f"/v1/files/{upload}/content", headers=keys["kept"])).body == content
        assert [(await host.chat("m", headers=each)).status for each in keys.values()] == [200, 401, 401]
        assert "pool.backup" in {each["action"] for each in (await new.get("/admin/audit"))["changes"]}

"""What a host does for a spare's weights when the manager's picture of it is wrong."""

import shutil
from types import SimpleNamespace

import pytest

from poold.models.spec import ModelSpec
from poold.weights.source import Unobtainable
from poold.wire import operations as ops
from poold.wire.fleet import DownloadTurn
from poold.worker.copies import supply


async def fetch_for_a_spare(tmp_path, holders):
    async def turn(_):
        return DownloadTurn()

    async def ask_hosts(*_):
        return holders

    manager = ops.Service()
    manager.on(ops.CLAIM_DOWNLOAD, turn)
    catalog = SimpleNamespace(environ={"HF_HUB_CACHE": str(tmp_path / "hub")})
    receiver = SimpleNamespace(holders=ask_hosts)
    weights = supply.WeightsSupply(
        node="a", store=None, catalog=catalog, manager=manager, receiver=receiver, tasks=None
    )
    with pytest.raises(Unobtainable) as refusal:
        async with weights.for_a_spare(ModelSpec(alias="m", model_name="org/m"), lambda _: None):
            pytest.fail("The engine would now download the weights.")
    assert weights.unobtainable == ("org/m",)
    return refusal.value.message


async def test_a_spare_downloads_nothing(tmp_path):
    assert "not downloaded for a spare" in await fetch_for_a_spare(tmp_path, [])


async def test_a_spares_copy_leaves_a_fifth_of_the_disk_free(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, free=299))
    monkeypatch.setattr(supply, "missing_in", lambda *_: [SimpleNamespace(size=100)])
    monkeypatch.setattr(supply, "CacheLanding", lambda *_: None)
    holder = SimpleNamespace(id="b", offer=SimpleNamespace(is_coming=False, commit=None))
    assert "a fifth of the disk" in await fetch_for_a_spare(tmp_path, [holder])
    assert supply.disk_for_spares(tmp_path) == 99

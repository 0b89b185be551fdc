"""What a host does for a spare's weights when the manager's picture of it is wrong."""

import shutil
from types import SimpleNamespace

import pytest
from attrs import evolve

from poold.config.catalog import Catalog
from poold.config.schema import Config
from poold.models.spec import ModelSpec
from poold.weights.source import Unobtainable
from poold.weights.store import WeightsStore
from poold.wire import operations as ops
from poold.wire.fleet import DownloadTurn
from poold.worker.copies import supply
from tests.support.stand_ins.hub import COMMIT, Hub

MODEL = ModelSpec(alias="m", model_name="org/open", revision=COMMIT)


@pytest.fixture
async def hub(aiohttp_server, tmp_path):
    return await Hub.serve(aiohttp_server, tmp_path)


def supply_of(hub, holders=(), limit_gib=None):
    async def turn(_):
        return DownloadTurn()

    async def ask_hosts(*_):
        return holders

    manager, catalog = ops.Service(), Catalog(Config(), hub.environ)
    manager.on(ops.CLAIM_DOWNLOAD, turn)
    unused = dict.fromkeys(("file", "files", "emit", "users", "references", "tasks"))
    store = WeightsStore(
        node="a", limit_gib=lambda: limit_gib, engine_for=catalog.engine_for, environ=hub.environ, **unused
    )
    receiver = SimpleNamespace(holders=ask_hosts)
    return supply.WeightsSupply(node="a", store=store, catalog=catalog, manager=manager, receiver=receiver, tasks=None)


async def refusal_of(weights, spec=MODEL):
    with pytest.raises(Unobtainable) as refusal:
        async with weights.for_a_spare(spec, lambda _: None):
            pytest.fail("The engine would now download the weights.")
    assert not weights.unobtainable, "A replica may still download them."
    return refusal.value.message


async def test_a_spare_downloads_nothing_even_if_the_branch_of_its_draft_model_has_moved(hub):
    weights = supply_of(hub)
    assert "'org/open' is not downloaded for a spare" in await refusal_of(weights)

    drafting = evolve(MODEL, args=('--speculative-config={"model": "org/open-draft"}',))
    await weights.pull(drafting, lambda _: None)
    async with weights.for_a_spare(drafting, lambda _: None):
        hub.push("d" * 40)
    assert "'org/open-draft' is not downloaded for a spare" in await refusal_of(weights, drafting)


@pytest.mark.parametrize(("free", "limit_gib"), [(299, None), (1000, 500)])
async def test_a_spares_copy_leaves_a_fifth_of_the_disk_and_other_weights(hub, monkeypatch, free, limit_gib):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, free=free))
    monkeypatch.setattr(supply, "missing_in", lambda *_: [SimpleNamespace(size=100)])
    monkeypatch.setattr(supply, "CacheLanding", lambda *_: None)
    holder = SimpleNamespace(id="b", offer=SimpleNamespace(is_coming=False, commit=None))
    assert "is not copied for a spare" in await refusal_of(supply_of(hub, [holder], limit_gib))

"""A spare that nobody has asked for pulls no image. The runtime is real podman."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from poold.config.schema import Config, ContainersConfig
from poold.domain import codec
from poold.domain.failures import EngineFailure
from poold.engines.base import Container
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.worker.drivers.spawner import Spawner
from poold.worker.instance.record import InstanceRecord
from tests.support.podman import own_podman, registry


@pytest.mark.slow
async def test_an_unasked_spare_uses_only_an_image_that_is_on_its_host(aiohttp_server, tmp_path):
    (may_finish := asyncio.Event()).set()
    with own_podman() as podman:
        server = await aiohttp_server(registry(podman.run("info", "--format", "{{.Host.Arch}}").strip(), may_finish))
        host = f"127.0.0.1:{server.port}"
        (file := tmp_path / "registries.conf").write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true\n')
        config = Config(containers=codec.read_strictly(podman.config, ContainersConfig))
        catalog = SimpleNamespace(environ=os.environ | {"CONTAINERS_REGISTRIES_CONF": str(file)})
        context = SimpleNamespace(config=lambda: config, catalog=catalog)
        engine = SimpleNamespace(container=lambda _: Container(image=f"{host}/server", has_program=True))

        async def prepare_a_spare(max_replicas):
            spec = ModelSpec(alias="m", fake=True, max_replicas=max_replicas)
            record = InstanceRecord(assignment=Assignment(id="i", spec=spec, spare="it collided"), created_at=0)
            await Spawner(record, context, engine, None).pull_image(lambda _: None)

        with pytest.raises(EngineFailure, match="is not pulled for a spare"):
            await prepare_a_spare(max_replicas=None)
        assert host not in podman.run("images")
        await prepare_a_spare(max_replicas=2)
        assert host in podman.run("images")
        await prepare_a_spare(max_replicas=None)

"""What a worker does to have a model ready, and to keep spares from costing others anything."""

import os
import subprocess
import time
from contextlib import closing

import pytest
from attrs import evolve

from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import SleepOverrides
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.util.units import MIB
from poold.worker.drivers.prefetch import Prefetch
from poold.worker.instance.lifecycle import Phase
from tests.support.simulated.virtual import VirtualHost

HOUR = 3600


def test_a_sleeper_is_kept_for_a_day_unless_it_is_dear_or_a_time_is_set():
    with closing(VirtualHost((24,) * 5, sleep={"level1_after_s": 0})) as host:
        host.add("kept", 18, [0])
        host.add("spare", 18, [1], spare="it collided")
        host.add("needs-ram", 18, [2], sleep=SleepOverrides(allow_level2=False))
        host.add("on-demand", 18, [3], min_replicas=0)
        host.add("timed", 18, [4], sleep=SleepOverrides(unload_after_s=2 * HOUR))
        for hours, loaded in ((1.9, 5), (0.2, 1), (23, 1), (1, 0)):
            host.advance(hours * HOUR)
            assert sum(level != "UNLOADED" for level in host.levels().values()) == loaded
            assert (host.levels()["kept"] == "SLEEP_2") == bool(loaded)


def test_a_host_that_is_short_of_ram_keeps_none():
    with closing(VirtualHost(sleep={"level1_after_s": 0})) as host:
        host.add("m", 18)
        host.advance(3 * HOUR)
        host.supervisor.scheduler.is_ram_short = True
        host.do(host.supervisor.scheduler.kick)
        host.advance(60)
        assert host.levels() == {"m": "UNLOADED"}


def test_a_spare_starts_only_once_the_model_that_it_unloads_is_out_of_use():
    with closing(VirtualHost(sleep={})) as host:
        host.add("used", 18, sleep=SleepOverrides(enabled=False))
        host.use("used")
        host.add("spare", 18, spare="it collided")
        host.advance(1700)
        assert host.levels() == {"used": "ACTIVE", "spare": "UNLOADED"}
        host.advance(200)
        assert host.levels() == {"used": "UNLOADED", "spare": "ACTIVE"}


def test_a_spare_is_the_first_to_be_unloaded_and_the_last_to_get_ram():
    with closing(VirtualHost(sleep={}, sleep_ram_gib=30)) as host:
        host.add("spare", 21, spare="it collided")
        host.add("needs-ram", 21, sleep=SleepOverrides(allow_level2=False))
        host.use("needs-ram", "spare")
        host.add("third", 21)
        host.use("third")
        assert host.levels() == {"spare": "UNLOADED", "needs-ram": "SLEEP_1", "third": "ACTIVE"}

    with closing(VirtualHost((24, 24), sleep={"level1_after_s": 100}, sleep_ram_gib=20)) as host:
        host.add("spare", 18, [0], spare="it collided")
        host.add("needs-ram", 18, [1], sleep=SleepOverrides(allow_level2=False, level1_after_s=200))
        host.advance(400)
        assert host.levels() == {"spare": "SLEEP_2", "needs-ram": "SLEEP_1"}


def test_a_spare_abandons_its_start_for_the_neighbour_that_it_has_put_to_sleep():
    with closing(VirtualHost(sleep={})) as host:
        host.add("used", 18)
        host.use("used")
        spare = host.add("spare", 18, spare="it collided")
        while spare.phase is not Phase.LAUNCHING:
            host.advance(1)
        assert host.levels()["used"] == "SLEEP_1"
        (waited_s,) = host.use("used")
        assert waited_s < 5 and host.levels() == {"used": "ACTIVE", "spare": "UNLOADED"}


@pytest.mark.parametrize(("gap_s", "min_awake_s"), [(2, 0), (15, 10), (55, 10)])
def test_a_spare_does_not_start_between_the_requests_of_a_neighbour_in_steady_use(gap_s, min_awake_s):
    with closing(VirtualHost(sleep={"min_awake_s": min_awake_s})) as host:
        host.add("used", 18)
        host.use("used")
        for number in range(30):
            host.advance(gap_s)
            assert host.use("used") == [0]
            if not number:
                host.add("spare", 18, spare="it collided")
        host.advance(180)
        assert host.levels() == {"used": "SLEEP_1", "spare": "ACTIVE"}


@pytest.mark.parametrize("allow_level2", [True, False])
def test_as_few_spares_as_needed_give_their_ram_to_a_model_that_comes_later(allow_level2):
    with closing(VirtualHost((24,) * 3, sleep={"level1_after_s": 100}, sleep_ram_gib=40)) as host:
        host.add("stale", 18, [0], spare="it collided")
        host.add("fresh", 18, [1], spare="it collided")
        host.use("stale", "fresh")
        host.advance(200)
        assert host.levels() == {"stale": "SLEEP_1", "fresh": "SLEEP_1"}
        host.add("later", 18, [2], weights_gib=12, sleep=SleepOverrides(allow_level2=allow_level2))
        host.advance(300)
        assert host.levels() == {"stale": "UNLOADED", "fresh": "SLEEP_1", "later": "SLEEP_1"}


def test_a_spare_finishes_its_request_before_it_gives_up_its_ram():
    with closing(VirtualHost((24, 24), sleep={"level1_after_s": 100}, sleep_ram_gib=20)) as host:
        host.add("spare", 18, [0], spare="it collided")
        host.advance(200)
        running = host.request("spare", takes_s=60)
        host.add("later", 18, [1])
        assert host.finish(running)[0] < 5
        host.advance(200)
        assert host.levels()["later"] == "SLEEP_1"


@pytest.mark.parametrize("is_from_hub", [False, True])
def test_a_prefetch_puts_the_weights_into_the_page_cache(tmp_path, is_from_hub):
    folder, size = tmp_path / "models--org--m/snapshots/abc", 16 * MIB
    folder.mkdir(parents=True)
    with (folder / "model.safetensors").open("w+b", buffering=0) as file:
        file.write(os.urandom(size))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if is_cached(file, size):
            pytest.skip("This file system does not drop its cache.")
        spec = ModelSpec(alias="m", model_name="org/m")
        spec = spec if is_from_hub else evolve(spec, model_path=str(folder))
        assignment = Assignment(id="i", spec=spec, commit="abc", facts=ModelFacts(weights_bytes=size))
        Prefetch({"HF_HUB_CACHE": str(tmp_path)}).begin(assignment)
        deadline = time.monotonic() + 30
        while not is_cached(file, size):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def is_cached(file, size):
    found = subprocess.run(["fincore", "-nbo", "RES", file.name], capture_output=True, check=True)
    return int(found.stdout) >= size

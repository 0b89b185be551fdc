"""Models of real sizes. An 8B model has 16.06 GB of weights, and a GPU of 24 GiB holds one of them awake."""

import json

import pytest
from attrs import evolve
from click.testing import CliRunner

from benchmarks.features.sizes import weights_gb
from poold.cli import main
from poold.config.schema import Config, SleepConfig, WorkerConfig
from poold.engines.vllm.sizing.facts import facts_of
from poold.simulation.baseline import stop_and_start
from poold.simulation.pool import simulate
from poold.simulation.scenario import Arrival, Scenario, models_for
from poold.simulation.sizes import Bandwidth, with_sizes
from poold.weights.files import ModelFiles
from tests.support.stand_ins.models import model_folders as real

SMALL = facts_of(ModelFiles(real.LLAMA_8B_BYTES, {"config.json": real.LLAMA_8B}), ())
LARGE = facts_of(ModelFiles(real.LLAMA_70B_BYTES, {"config.json": real.LLAMA_70B}), ())
COPY_S, READ_S, PIN_S = 16.06 / 20, 16.06 / 4, 16.06 / 1.6


def scenario(*arrivals, facts=SMALL, gpu_gib=24, sleep_ram_gib=1000, **sleep):
    sleep = {"level1_after_s": 0, "level2_after_s": 0, "unload_after_s": 0, "min_awake_s": 0} | sleep
    config = Config(sleep=SleepConfig(**sleep), worker=WorkerConfig(sleep_ram_gib=sleep_ram_gib))
    models = models_for(sorted({name for _, name in arrivals}), config, 0.85, 1)
    if gpu_gib == 24:
        models = {name: evolve(spec, max_model_len=8192) for name, spec in models.items()}
    plain = Scenario(arrivals=[Arrival(*each) for each in arrivals], models=models, config=config, gpu_gib=gpu_gib)
    return with_sizes(plain, dict.fromkeys(models, facts), Bandwidth())


def test_a_swap_takes_the_time_of_moving_the_weights():
    arrivals = (0, "a"), (100, "b"), (200, "a")
    through_ram = 2 * (0.2 + COPY_S)
    # b has not slept before, so it has to pin its RAM.
    assert simulate(scenario(*arrivals), 1).waits == pytest.approx([through_ram + PIN_S, *[through_ram] * 2], abs=0.01)
    assert simulate(scenario(*arrivals, sleep_ram_gib=0), 1).waits == pytest.approx([0.2 + 0.5 + READ_S] * 3, abs=0.01)
    assert stop_and_start(scenario(*arrivals), 1).waits == pytest.approx([0, 40 + READ_S, 40 + READ_S])


def test_wakes_on_one_host_share_its_disk():
    alone, *together = simulate(scenario((100, "a"), (200, "a"), (200, "b"), level2_after_s=10), 2).waits
    assert alone == pytest.approx(0.5 + READ_S, abs=0.01)
    assert max(together) == pytest.approx(0.5 + 2 * READ_S, abs=0.01)


def test_weights_that_were_read_ahead_must_still_be_copied_to_the_gpu():
    # a waits until b's request has ended and b is asleep, which is long enough to read all its weights.
    waits = simulate(scenario((100, "b"), (100.5, "a"), sleep_ram_gib=0), 1).waits
    assert waits == pytest.approx([0, 4.5 + 0.2 + 0.2 + COPY_S], abs=0.01)


def test_the_sizer_spreads_a_large_model_and_lets_small_ones_share_a_gpu():
    large = scenario((0, "a"), facts=LARGE, gpu_gib=80)
    assert large.models["a"].fewest_gpus == 4
    assert large.timings_of("a").wake1_s == pytest.approx(0.2 + 141.1 / 4 / 20)
    assert simulate(large, 4).waits == [0]
    assert simulate(scenario((0, "a"), (0, "b"), gpu_gib=80), 1).waits == [0, 0]


def test_the_command_reads_the_sizes_from_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = real.model_folder(tmp_path / "model", real.LLAMA_8B, real.LLAMA_8B_BYTES)
    (tmp_path / "trace.csv").write_text("time,model\n0,a\n100,b\n")

    def run(path, *args):
        (tmp_path / "pool.toml").write_text("".join(f'[models.{name}]\nmodel_path = "{path}"\n' for name in "ab"))
        return CliRunner().invoke(main, ["simulate", "trace.csv", "--config=pool.toml", "--json", "--gpus=1", *args])

    result = run(folder, "--real-sizes", "--gpu-gib=24", "--disk-gb-per-s=1")
    assert "Warning" not in result.stderr
    assert json.loads(result.stdout)["stop_and_start"]["runs"][0]["longest_s"] == pytest.approx(40 + 16.06)
    assert "'a' cannot be sized. /absent does not exist" in run("/absent", "--real-sizes").stderr
    assert "needs --real-sizes" in run(folder, "--disk-gb-per-s=1").stderr


@pytest.mark.parametrize(
    ("name", "size"),
    [("Qwen3-30B-A3B", 60), ("Qwen3-32B-FP8", 33.6), ("Mixtral-8x7B-v0.1", None), ("Llama-4-Scout-17B-16E", None)],
)
def test_the_benchmark_takes_only_names_that_give_the_size(name, size):
    assert weights_gb(name, {}) == size

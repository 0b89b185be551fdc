import asyncio
import json

import pytest
from click.testing import CliRunner

from benchmarks import savings
from poold.cli import main
from poold.simulation.outcome import REFUSED, Goal, Run, RunSummary
from poold.simulation.scenario import Arrival
from poold.simulation.study import search
from tests.support.waiting import until

# Three models are busy at once, and later a fourth is.
TRACE = "time,model,duration_s\n0,a,60\n0,b,60\n0,c,60\n100,d,5\n"


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.csv").write_text(TRACE)
    return lambda *args, trace="trace.csv": CliRunner().invoke(main, ["simulate", trace, *args])


def test_it_finds_the_fewest_gpus(simulate):
    found = json.loads(simulate("--json").stdout)
    assert found["simulated"] is True
    assert (found["stop_and_start"]["fewest_gpus"], found["dedicated_gpus"]) == (4, 4)
    runs = {run["gpus"]: run for run in found["poold"]["runs"]}
    fewest = found["poold"]["fewest_gpus"]
    assert fewest == 3
    assert runs[fewest]["longest_s"] == 4
    assert runs[fewest - 1]["longest_s"] > 60


def test_the_table_and_the_plot_say_that_they_are_simulated(simulate, tmp_path):
    text = simulate("--gpus", "4, 1", "--plot", "waits.svg").stdout
    assert text.startswith("Simulated: 4 requests for 4 models")
    assert "poold: 4 or fewer\n" in text
    assert "Simulated waiting time against GPUs" in (tmp_path / "waits.svg").read_text()


def test_the_config_gives_sizes_and_sleep(simulate, tmp_path):
    models = "".join(f'[models.{name}]\nmodel_name = "o/m"\nmemory_gib = 19\nworker_id = "x"\n' for name in "abcd")
    (tmp_path / "pool.toml").write_text("[sleep]\nlevel1_after_s = 50\n" + models)
    (run,) = json.loads(simulate("--config", "pool.toml", "--gpus", "1", "--json").stdout)["poold"]["runs"]
    assert run["longest_s"] <= 4
    assert run["wakes"] >= 1


def test_a_goal_that_no_pool_meets_names_the_late_models(simulate, tmp_path):
    (tmp_path / "rare.csv").write_text("time,model\n0,rare model\n100000,rare model\n")
    assert "poold: not met with 1; most often late are 'rare model'" in simulate(trace="rare.csv").stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--gpus", "0"], "must list numbers from 1"),
        (["--gpus", "4-8"], "must list numbers from 1"),
        (["--wait-s", "nan"], "not a finite number"),
        (["--share", "1"], "needs 80.0 GiB, and 79.5 GiB is available"),
        (["--from-hour", "1"], "The last one is at hour 0.03"),
        (["--plot", "waits.txt"], "must end in .svg"),
        (["--plot", "none/waits.svg"], "the folder none does not exist"),
        (["--config", "none.toml"], "none.toml: No such file"),
        (["none.csv"], "none.csv cannot be read: No such file"),
    ],
)
def test_bad_options_are_refused(simulate, args, message):
    result = simulate(*args)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("first", [1, 7, 40])
def test_the_search_ends_beside_a_size_that_fails(first):
    for needed in range(1, 42):
        tried = []
        search(lambda gpus: tried.append(gpus) or gpus >= needed, first, 40)  # noqa: B023
        assert {needed - 1, needed} - {0, 41} <= set(tried) <= set(range(1, 41))
        assert len(tried) == len(set(tried))


@pytest.mark.parametrize(("late", "met", "p99"), [([], True, 10), ([REFUSED] * 2, True, 10), ([11] * 3, False, 11)])
def test_the_goal_allows_exactly_its_share_of_misses(late, met, p99):
    outcome = RunSummary.of(1, [Arrival(0, "a")] * 200, Run([10] * (200 - len(late)) + late), Goal())
    assert (outcome.meets_goal, outcome.goal_percentile_s) == (met, p99)


def test_the_benchmark_reports_the_second_half_of_the_day(tmp_path):
    (tmp_path / "day.csv").write_text("client,start_s,rate_per_s,cv\n0,0,9,0\n1,600,9,0\n1,43200,5,0\n")
    savings.main([str(tmp_path / "day.csv"), "--out", str(tmp_path)])
    found = json.loads((tmp_path / "savings.json").read_text())["poold"]
    assert (found["fewest_gpus"], found["runs"][0]["requests"]) == (1, 30)


@pytest.mark.slow
async def test_a_real_pools_audit_log_gives_its_wakes_again(nodes, simulate):
    node = await nodes(worker={"simulated_gpus": [80]}, sleep={"min_awake_s": 0})
    for name in "ab":
        await node.register(name, gpu_memory_utilization=0.85, fake_delay_ms=50)
    for name in "baabba":
        assert (await node.chat(name)).status == 200
    (log,) = await until(
        lambda: [each for each in node.state_dir.rglob("audit*") if each.read_text().count("ttft_s") == 6]
    )
    quick = ["--sleep-s=0", "--wake1-s=0", "--gpus=1", "--json"]
    result = await asyncio.to_thread(simulate, *quick, trace=str(log))
    (run,) = json.loads(result.stdout)["poold"]["runs"]
    assert (run["requests"], run["wakes"]) == (6, len(await node.events("woke"))) == (6, 3)


def test_a_split_sends_its_requests_to_its_models_and_other_names_are_pointed_out(simulate, tmp_path):
    models = "".join(f"[models.{name}]\nfake = true\n" for name in "ab")
    (tmp_path / "pool.toml").write_text(models + "[splits.chat]\ntargets = { a = 50, b = 50 }\n")
    (tmp_path / "chat.csv").write_text("time,model,duration_s\n" + "0,chat,60\n" * 20 + "1000,A,1\n")

    result = simulate("--config", "pool.toml", trace="chat.csv")

    assert result.stdout.startswith("Simulated: 21 requests for 3 models") and "poold: 2\n" in result.stdout
    assert result.stderr.endswith("each a model of its own: 'A'.\n")


@pytest.mark.parametrize(("asked", "dedicated", "fell_back"), [("chat", 1, 1), ("paid", 0, 0)])
def test_a_remote_model_needs_no_gpu_and_takes_what_spills(simulate, tmp_path, asked, dedicated, fell_back):
    chat = '[models.chat]\nfake = true\ncapacity = 1\nfallbacks = ["paid"]\nspill_after_s = 3\n' * dedicated
    (tmp_path / "pool.toml").write_text(chat + '[models.paid]\nengine = "remote"\nurl = "https://api.example.com/v1"\n')
    (tmp_path / "trace.csv").write_text("time,model,duration_s\n" + f"0,{asked},60\n" * 2)

    found = json.loads(simulate("--config", "pool.toml", "--json").stdout)

    (run,) = found["poold"]["runs"]
    assert (found["dedicated_gpus"], run["meets_goal"], run["fell_back"]) == (dedicated, True, fell_back)
    assert ("fell back" in simulate("--config", "pool.toml").stdout) == bool(fell_back)


def test_batch_lines_unknown_sizes_and_names_that_differ_in_case_are_pointed_out(simulate, tmp_path):
    plain = {"role": "router", "time": 100, "queue_s": 0, "duration_s": 1, "ttft_s": 0.1}
    entries = [plain | {"model": name} for name in ("chat", "Chat")] + [plain | {"model": "b", "client": "batch"}] * 9
    (tmp_path / "audit.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in entries))

    result = simulate("--gpus", "2", trace="audit.jsonl")

    assert result.stdout.startswith("Simulated: 2 requests for 2 models")
    assert "9 batch lines are left out" in result.stderr
    assert "'Chat' and 'chat' differ only in case" in result.stderr
    assert "The size of 2 of the 2 models is unknown, so each counts as 85%" in result.stderr


@pytest.mark.parametrize(
    ("args", "message"), [(["--add-hosts", "1"], "needs --pool"), (["--pool"], "does not go with")]
)
def test_the_options_of_a_pool_and_of_a_trace_do_not_mix(simulate, args, message):
    assert message in simulate(*args).stderr

"""Whatever users give the parsers, they get a sound result or a clear refusal, and never a crash."""

import asyncio
import io
import json
import posixpath
import re
import tomllib
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import tomli_w
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from yarl import URL

from poold.batch.lines import index_lines, parse_line
from poold.cli.importers.litellm.config import import_litellm
from poold.cli.importers.llama_swap.config import import_llama_swap
from poold.config.loading import config_from
from poold.domain.access import KeySpec
from poold.domain.errors import PoolError
from poold.domain.models.facts import ModelFacts
from poold.domain.models.hours import are_open, beginnings
from poold.engines.vllm.install import Package
from poold.engines.vllm.parsers import with_parsers
from poold.router.api.upstream import resolve_upstream
from poold.weights.files import ModelFiles
from poold.weights.folder import FilesError, Rigour, read_model
from poold.wire.routes import Route
from tests.sizing.test_fitting import spec_of
from tests.support.stand_ins.batch_files import CHAT, line

fuzzed = settings(max_examples=300, deadline=None, database=None)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner), max_leaves=4
)


def made_of(*pieces, between="", most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map(between.join)


def mostly(usual):
    return st.integers(0, 5).flatmap(lambda draw: usual if draw < 5 else anything)


def table(**fields):
    return mostly(st.fixed_dictionaries({}, optional={name: mostly(each) for name, each in fields.items()}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


batch_lines = st.text("ab", min_size=1, max_size=3).map(line) | table(
    custom_id=st.text(max_size=2), method=st.just("POST"), url=st.just(CHAT), body=table(model=st.just("m"))
).map(lambda value: json.dumps(value) + "\n")


@seed(1)
@fuzzed
@given(st.lists(batch_lines, min_size=1, max_size=5), st.sampled_from(["\n", "\r\n", "\n \n", "\n\ufeff"]))
def test_each_batch_line_is_indexed_once_or_named_as_a_problem(lines, ending):
    data = "".join(lines).replace("\n", ending).encode()
    found = index_lines(io.BytesIO(data), CHAT, 100, lambda *_: "m")
    spans = found.spans.get("m", [])
    ids = [parse_line(data[at : at + size]).custom_id for at, size in zip(spans[::2], spans[1::2], strict=True)]
    assert len(set(ids)) == len(ids) == found.total - len(found.problems)
    assert found.problems or found.total == len(lines)
    assert all(each.line and each.message for each in found.problems)


minutes = st.integers(0, 24 * 60 - 1)


@seed(1)
@fuzzed
@given(st.integers(0, 6), minutes, minutes, st.integers(0, 7 * 24 * 60 - 1))
def test_hours_are_open_from_their_start_to_their_end_and_at_no_other_time(day, start, end, minute):
    if start != end:
        name = ["Mon", "TUE", "wednesday", "Thurs", "fri", "Sat", "Sunday"][day]
        entry, monday = f" {name}  {start // 60}:{start % 60:02} - {end // 60:02}:{end % 60:02}", 4 * 86_400
        since_start = (minute - day * 24 * 60 - start) % (7 * 24 * 60)
        assert are_open([entry], "UTC", monday + 60 * minute) == (since_start < (end - start) % (24 * 60))
        assert list(beginnings([entry], "UTC", monday)) == [monday + 60 * (day * 24 * 60 + start)]


PATH_PIECES = "/ / // . .. %2e %2E%2e %2f %5c %25 %00 %0d%0a %20 ; %3f %ff %ef%bc%8f %ef%bc%8e api sleep exact x ?a=%0a"


@seed(1)
@settings(fuzzed, max_examples=1000)
@given(st.sampled_from(["org/m/api/", "org%2Fm/api/", "org/m/exact", "org/m/", ""]), made_of(*PATH_PIECES.split()))
def test_a_server_is_asked_only_for_a_path_that_its_spec_lists(start, rest):
    raw, routes = f"/upstream/{start}{rest}", {"org/m": Route(alias="org/m", paths=("/api/", "/exact"))}
    request = SimpleNamespace(method="GET", raw_path=raw, rel_url=URL(raw, encoded=True))
    try:
        name, asked = resolve_upstream(request, SimpleNamespace(route_for=routes.get), KeySpec(name="k"))
    except PoolError as error:
        assert error.status == 404
        return
    # Some servers decode twice, take a backslash for a slash, or drop what follows a semicolon.
    decoded = unquote(unquote(asked.target.partition("?")[0])).replace("\\", "/")
    path = posixpath.normpath(re.sub(";[^/]*", "", decoded))
    assert name == "org/m"
    assert path in ("/api", "/exact") or path.startswith("/api/")
    assert re.fullmatch("[!-~]+", asked.target)


WORDS = "llama-server|vllm serve|docker run|python|-m|-hf|--port|${PORT}|${x}|${MODEL_ID}|${env.A}|a.gguf|org/m|-c"
commands = made_of(*WORDS.split("|"), "-e", "-p", "A=1", "0", "-1", "'", "\\\n", "#", "--name", "=", between=" ")
names = st.sampled_from(["a", "b", "org/m", "a b", "", "é", "../x", "x" * 300])
parameters = st.dictionaries(st.sampled_from(["top_p", "model", "n?", ""]), anything, max_size=2)
filters = table(setParams=parameters, setParamsByID=st.dictionaries(names, parameters, max_size=2))
urls = st.sampled_from(["http://127.0.0.1:${PORT}", "http://127.0.0.1:9/v1", "https://[::1", "host:x", ""])
swapped_models = table(
    cmd=commands,
    cmdStop=commands,
    proxy=urls,
    env=st.lists(st.sampled_from(["A=1", "CUDA_VISIBLE_DEVICES=0,1", "CUDA_VISIBLE_DEVICES=", "B", "=x"])),
    ttl=st.integers(-2, 10),
    aliases=st.lists(names, max_size=2),
    checkEndpoint=st.sampled_from(["none", "/ready", "ready"]),
    useModelName=names,
    concurrencyLimit=st.integers(-1, 3),
    filters=filters,
)
llama_swap_configs = st.fixed_dictionaries(
    {"models": st.dictionaries(names, swapped_models, min_size=1, max_size=2), "macros": st.just({"x": "${PORT}"})},
    optional={
        "peers": st.dictionaries(names, table(proxy=urls, models=st.lists(names, max_size=2)), max_size=1),
        "groups": st.dictionaries(names, table(members=st.lists(names), persistent=st.booleans()), max_size=1),
        "hooks": table(on_startup=table(preload=st.lists(names, max_size=2))),
        "apiKeys": mostly(st.lists(names, max_size=1)),
        "healthCheckTimeout": scalars,
    },
)


@seed(1)
@fuzzed
@given(llama_swap_configs)
def test_an_import_is_refused_or_gives_a_config_that_loads(folder, source):
    (file := folder / "config.yaml").write_text(yaml.safe_dump(source))
    try:
        imported = import_llama_swap(file, {"A": "1"})
    except PoolError as error:
        assert error.status == 400
        return
    config = config_from(tomllib.loads(tomli_w.dumps(imported.config)), folder / "poold.toml", {})
    assert config.models.keys() == imported.tables["models"].keys()
    assert len(config.models) >= len(source["models"]) or imported.notes


public = st.sampled_from(["a", "b", "a b", "a/*", "*", "a/x", "a@1", "**"])
amounts = st.sampled_from([0, 1, 2.5, "3", "os.environ/A"])
deployments = st.fixed_dictionaries(
    {
        "model_name": public,
        "litellm_params": mostly(
            st.fixed_dictionaries(
                {"model": mostly(st.sampled_from(["openai/x", "openai/*", "azure/x", "bedrock/x", "x", "*"]))},
                optional=dict.fromkeys(("weight", "order", "temperature", "input_cost_per_token"), mostly(amounts))
                | {"api_base": mostly(urls), "api_key": mostly(names), "extra_headers": table(a=amounts)},
            )
        ),
    }
)
routing = table(
    fallbacks=st.lists(st.dictionaries(public, st.lists(public, max_size=2), max_size=1), max_size=2),
    model_group_alias=st.dictionaries(public, public, max_size=2),
)
limited = {"models": mostly(st.lists(public, max_size=2)), "budget_duration": mostly(st.just("2d"))}
limited |= dict.fromkeys(("max_budget", "spend", "rpm_limit"), mostly(amounts)) | {"key_alias": mostly(names)}
key_rows = st.fixed_dictionaries({"token": st.just("a" * 64)}, optional=limited | {"team_id": st.just("t")})


@seed(1)
@fuzzed
@given(st.lists(deployments, max_size=4), routing, key_rows, st.fixed_dictionaries({}, optional=limited))
def test_litellm_is_refused_or_gives_a_config_that_loads_and_names_what_it_lacks(folder, models, router, key, team):
    (file := folder / "config.yaml").write_text(yaml.safe_dump({"model_list": models, "router_settings": router}))
    (rows := folder / "keys.json").write_text(json.dumps([key, team | {"team_id": "t"}]))
    try:
        imported = asyncio.run(import_litellm(file, [str(rows)], {"A": "1"}))
    except PoolError as error:
        assert error.status == 400
        return
    config = config_from(tomllib.loads(tomli_w.dumps(imported.config)), folder / "poold.toml", {})
    served = {*config.splits, *(name for spec in config.models.values() for name in spec.names)}
    assert all(each["model_name"] in served or each["model_name"] in str(imported.notes) for each in models)


SIGNS = "<think> [THINK] <tool_call> arguments <function= <parameter= [TOOL_CALLS] <|python_tag|> {% {{ \0 \ud800 é"
templates = made_of(*SIGNS.split())


@seed(1)
@fuzzed
@given(
    table(chat_template=templates | st.lists(table(name=st.text(), template=templates), max_size=2)),
    st.none() | st.binary(max_size=20),
    table(model_type=st.sampled_from(["qwen3", "gpt_oss", "deepseek_v4"])),
)
def test_any_chat_template_gets_only_parsers_that_vllm_has(folder, tokenizer, jinja, config):
    files = {"tokenizer_config.json": json.dumps(tokenizer).encode(), "config.json": json.dumps(config).encode()}
    files |= {} if jinja is None else {"chat_template.jinja": jinja}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    try:
        _, found = read_model(files, folder.joinpath, Rigour.NONE)
    except FilesError as problem:
        assert "config.json" in problem.report["detail"]
        return
    package = Package(tool_parsers=("hermes", "mistral"), reasoning_parsers=("qwen3",))
    facts = with_parsers(ModelFacts(), spec_of(), ModelFiles(1, **found), package)
    assert facts.tool_parser in (None, *package.tool_parsers)
    assert facts.reasoning_parser in (None, *package.reasoning_parsers)
    assert facts.thinks or not facts.reasoning_parser

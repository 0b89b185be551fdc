"""The program itself: help, completion, finding the pool, and exit codes."""

import os
import re
import subprocess
import sys

import click
import pytest

from poold.cli import main
from poold.cli.catalog import COMMANDS
from poold.cli.commands.status import bar_cells
from poold.cli.output.plain import plain
from tests.support.commands import poold
from tests.support.pool import ROOT
from tests.support.waiting import free_port


def every_command():
    context = click.Context(main)
    for word in COMMANDS:
        command = main.get_command(context, word)
        if isinstance(command, click.Group):
            yield from (((word, name), each) for name, each in command.commands.items())
        else:
            yield (word,), command


def test_help_imports_nothing_heavy():
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "poold", "--help"], capture_output=True, text=True, cwd=ROOT
    )

    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.stderr.splitlines()}
    assert "click" in imported and "status" in ran.stdout
    assert not imported & {"aiohttp", "asyncio", "attrs", "cattrs", "rich", "msgspec"}


async def test_every_command_has_help_json_and_a_place_in_the_docs():
    manual = (ROOT / "docs/running/commands.md").read_text()
    for words, command in every_command():
        assert command.help and f"poold {' '.join(words)}" in (await poold(None, *words, "--help")).out
        assert words == ("completion",) or any("--json" in each.opts for each in command.params), words
        assert re.search(rf"`(poold )?{' '.join(words).removesuffix(' list')}\b", manual), words


async def test_a_mistyped_command_gets_a_hint():
    assert "Did you mean 'status'?" in (await poold(None, "stauts", code=2)).err


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("\x1b[1;36m(APIServer)\x1b[0m ok", "(APIServer) ok"),
        ("\x1b]0;title\x07\x1b[2J", r"\x1b]0;title\x07\x1b[2J"),
        ("a\rb\nc\x9b\u202e\udc80", r"a\rb\nc\x9b\u202e\udc80"),
        ("模型\t[red]", "模型\t[red]"),
    ],
)
def test_text_cannot_drive_the_terminal(given, shown):
    assert plain(given) == shown


@pytest.mark.parametrize(
    ("sizes", "total", "cells"),
    [
        ((12, 6, 0), 24, [12, 6, 0, 6]),
        ((998, 1, 1), 1000, [22, 1, 1, 0]),
        ((30, 0, 30), 24, [12, 0, 12, 0]),
        ((0, 0, 0), 0, [0, 0, 0, 24]),
    ],
)
def test_a_bar_keeps_its_width(sizes, total, cells):
    assert bar_cells(sizes, total) == cells


async def test_the_pool_is_found_by_flag_environment_or_file(nodes, tmp_path):
    node = await nodes(router={"admin_key": "secret"})
    (empty := tmp_path / "empty.toml").touch()
    nowhere = f"127.0.0.1:{free_port()}"

    async def workers(*args, code=0, **env):
        return await poold(None, "workers", *args, code=code, env={"POOLD_CONFIG": str(empty)} | env)

    assert (await workers("--config", node.config_file)).row(node.name)[1] == "ACTIVE"
    await poold(None, "--config", node.config_file, "workers", env={"POOLD_CONFIG": str(empty)})
    await workers(POOLD_URL=node.url(), POOLD_ADMIN_KEY="secret")
    await workers("--url", f"{node.url()}/v1/", "--admin-key", "secret", POOLD_URL=nowhere, POOLD_ADMIN_KEY="wrong")
    assert "needs a key" in (await workers("--url", node.url(), code=4)).err
    assert "refused the key" in (await workers("--url", node.url(), "--admin-key", "wrong", code=4)).err
    assert "Is poold running?" in (await workers("--url", nowhere, code=3)).err
    assert "not a URL" in (await workers("--url", "ftp://127.0.0.1", code=2)).err
    await workers("--url", node.url(), "--admin-key", "two\nlines", code=2)

    node.write_config(sleep={"mistyped": 1})
    await poold(node, "workers")
    missing = await poold(node, "models", "show", "nothing", "--json", code=1)
    assert missing.json["error"]["code"] == "model_not_found"


async def test_bash_completes_commands_and_the_pools_names(nodes, tmp_path):
    node = await nodes(models={"org/qwen": {"fake": True, "min_replicas": 0}})
    (program := tmp_path / "poold").write_text(f'#!/bin/sh\nexec {sys.executable} -m poold "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(poold completion bash)"
        try() { COMP_WORDS=(poold "$@"); COMP_CWORD=$#; COMPREPLY=(); _poold_completion poold; echo "${COMPREPLY[*]}"; }
        try mo; try models s; try logs org
    """
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "POOLD_CONFIG": str(node.config_file)}

    ran = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)

    assert ran.stdout.splitlines() == ["models", "show set stop sleep", "org/qwen"], ran.stderr


async def test_a_file_that_a_flag_names_wins_over_the_variables(nodes):
    meant = await nodes("meant", router={"admin_key": "its-key"})
    other = await nodes("other", router={"admin_key": "other-key"})
    env, flag = {"POOLD_URL": other.url(), "POOLD_ADMIN_KEY": "other-key"}, ("--config", meant.config_file)

    assert (await poold(None, "reload", "--json", *flag, env=env)).json["node_id"] == "meant"
    assert (await poold(None, *flag, "workers", env=env)).row("meant")
    assert (await poold(None, "workers", *flag, "--url", meant.url(), env=env)).row("meant")
    assert (await poold(meant, "workers", env=env)).row("other")

    del meant.config["router"]["admin_key"]
    meant.write_config()
    assert (await poold(None, "workers", *flag, env=env | {"POOLD_ADMIN_KEY": "its-key"})).row("meant")

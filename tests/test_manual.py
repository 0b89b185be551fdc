"""README.md and docs/ agree with the code, and their links lead somewhere."""

import re
import shlex
import textwrap
import tomllib

import attrs
import click
import pytest

from poold.cli import main
from poold.cli.exits import Exit
from poold.cli.fields import fields_from
from poold.cli.importers.litellm.config import import_litellm
from poold.cli.importers.llama_swap.config import import_llama_swap
from poold.config import changes
from poold.config.loading import config_from
from poold.config.schema import Settings
from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.domain.models.parts import SleepOverrides
from poold.domain.models.spec import LAUNCH_FIELDS
from poold.models.spec import ModelSpec
from poold.protocols.registry import ENDPOINTS
from poold.wire.operations import ADMIN, ROUTER
from tests.support.pool import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TABLES = {field.name: field.type for field in attrs.fields(Settings) if attrs.has(field.type)}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCE.sub("", page.read_text())


def blocks(page, language):
    return [textwrap.dedent(code) for kind, code in FENCE.findall(page.read_text()) if kind == language]


def section(name, heading):
    """The text from this heading to the next."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", prose(ROOT / "docs" / name), re.M | re.S)[1]


def rows(text):
    """The cells of every table, without the headers."""
    bodies = re.findall(r"^\|(?:---\|)+\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in "".join(bodies).splitlines()]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page_and_the_guides_first():
    listed = re.findall(r"\]\((docs/.*?)\)", PAGES[0].read_text().partition("\n## Docs\n")[2])
    assert sorted(ROOT / each for each in listed) == PAGES[1:]
    assert listed == sorted(listed, key=lambda each: "guides/" not in each)


def test_the_manual_has_at_most_40000_words():
    """To add something, first cut what is doubled, or what a message or --help already says."""
    assert sum(len(page.read_text().split()) for page in PAGES) <= 40_000


def documented_defaults(heading):
    return {
        key: default for keys, default, _ in rows(section("running/configuration.md", heading)) for key in quoted(keys)
    }


def wrong_defaults(documented, cls):
    """A plain default must be given as TOML. One that is empty or worked out later is described in words."""

    def agrees(cell, default):
        if isinstance(default, attrs.Factory) or attrs.has(type(default)) or default in (None, "", ()):
            return not re.fullmatch(r"`?([\d.,]+|true|false)`?", cell)
        value = list(default) if isinstance(default, tuple) else default
        return cell.startswith("`") and tomllib.loads(f"value = {cell.strip('`')}")["value"] == value

    fields = attrs.fields_dict(cls)
    return {key: cell for key, cell in documented.items() if not agrees(cell, fields[key].default)}


@pytest.mark.parametrize("table", TABLES)
def test_a_config_table_has_its_keys_and_their_defaults(table):
    documented = documented_defaults(f"`[{table}]`")
    assert documented.keys() == attrs.fields_dict(TABLES[table]).keys()
    assert wrong_defaults(documented, TABLES[table]) == {}


def test_the_spec_has_its_fields_and_their_defaults():
    replacing = documented_defaults("Fields that replace the engines")
    in_place = documented_defaults("Fields that change in place")
    # Adapters are part of the launch, but a running engine can take them.
    assert replacing.keys() == LAUNCH_FIELDS - {"loras"}
    assert in_place.keys() == attrs.fields_dict(ModelSpec).keys() - replacing.keys()
    del replacing["alias"], replacing["health_path"]
    assert wrong_defaults(replacing | in_place, ModelSpec) == {}

    [meaning] = [
        row[2]
        for row in rows(section("running/configuration.md", "Fields that change in place"))
        if row[0] == "`sleep`"
    ]
    assert quoted(meaning) == list(attrs.fields_dict(SleepOverrides))


def test_the_keys_that_need_a_restart():
    documented = {
        table.strip("[]"): set(quoted(keys))
        for tables, _, keys in rows(section("running/install.md", "Reload"))
        for table in quoted(tables)
    }
    config = config_from({}, None, {})
    needed = {
        table: {key for key in attrs.fields_dict(cls) if not changes._is_live(table, key, config, config)}
        for table, cls in TABLES.items()
    }
    assert documented == {table: set() for table in attrs.fields_dict(Settings)} | needed


@each_page
def test_toml_examples_are_valid_configs(page):
    for example in blocks(page, "toml"):
        config_from(tomllib.loads(example), ROOT / "poold.toml", {})


def resolve(words):
    """The name of the command that the words begin with, that command, and the other words."""
    command, name = main, []
    while isinstance(command, click.Group):
        if words and (inner := command.get_command(click.Context(command), words[0])):
            command, name, words = inner, [*name, words[0]], words[1:]
        elif command is not main and "list" in command.commands:
            command = command.commands["list"]
        else:
            break
    return " ".join(name).removesuffix(" list"), command, words


def command_names(group, *outer):
    for name in group.list_commands(context := click.Context(group)):
        if isinstance(command := group.get_command(context, name), click.Group):
            yield from command_names(command, *outer, name)
        else:
            yield " ".join((*outer, name)).removesuffix(" list")


def test_every_command_is_listed_once_with_options_that_it_takes():
    page = prose(ROOT / "docs/running/commands.md")
    tables = "\n".join(re.findall(r"^\| Command \|.*\n(?:\|.*\n)+", page, re.MULTILINE))
    documented = []
    for usage in quoted(" ".join(cell for cell, _ in rows(tables))):
        name, command, _ = resolve(usage.split())
        taken = {option for each in command.params for option in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"\[(-[\w-]+)", usage)) <= taken, usage
        documented.append(name)
    assert sorted(documented) == sorted(command_names(main))


@each_page
def test_shell_examples_are_commands_that_poold_takes(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if not re.match(r"(sudo )?poold ", line):
            continue
        words = shlex.split(line.removeprefix("sudo ").partition(" > ")[0], comments=True)
        _, command, rest = resolve(words[1:])
        # Only the parser runs, since converting a value may look for its file.
        values, extra, _ = command.make_parser(click.Context(command)).parse_args(rest)
        assert extra == [], line
        if isinstance(assignments := values.get("assignments"), tuple):
            codec.read_strictly({"alias": "m", "model_name": "org/m"} | fields_from(assignments), ModelSpec)


def test_exit_codes():
    assert [int(row[0]) for row in rows(section("running/commands.md", "Exit codes"))] == [0, *Exit]


def test_error_codes_and_their_statuses():
    documented = {
        code: int(status[:3]) for status, codes in rows(section("clients/api.md", "Errors")) for code in quoted(codes)
    }
    assert documented == {code: PoolError(code, "").status for code in Code}


def test_event_kinds():
    assert {kind for row in rows(section("running/monitoring.md", "Events")) for kind in quoted(row[0])} == set(
        EventKind
    )


def test_inference_routes():
    documented = {path for row in rows(section("clients/gateway.md", "Inference routes")) for path in quoted(row[1])}
    assert documented == {endpoint.path for endpoint in ENDPOINTS}


def test_every_admin_operation_has_a_row():
    """A cell such as "`PUT`, `DELETE /a/b`, `/c`" stands for both methods on /a/b and on /a/c."""
    documented = set()
    for cell, _ in rows(section("clients/api.md", "Router (8000)")):
        first, *others = re.findall(r"/[\w/{}-]+", cell)
        paths = [first, *(each if each.count("/") > 1 else first.rpartition("/")[0] + each for each in others)]
        documented |= {(method, path) for method in re.findall(r"`([A-Z]+)", cell) for path in paths}
    public = [each for each in (*ADMIN, *ROUTER) if not each.internal]
    assert {(each.method, f"/admin{each.path}".replace("{worker_id}", "{id}")) for each in public} - documented == set()


async def test_the_litellm_guide_shows_what_the_import_writes(tmp_path):
    guide = ROOT / "docs/guides/from-litellm.md"
    [original], [shown] = blocks(guide, "yaml"), blocks(guide, "toml")
    (file := tmp_path / "config.yaml").write_text(original)

    assert (await import_litellm(file, [], {})).config == tomllib.loads(shown)


def test_the_llama_swap_guide_shows_what_the_import_writes(tmp_path):
    guide = ROOT / "docs/guides/from-llama-swap.md"
    [original], [shown] = blocks(guide, "yaml"), blocks(guide, "toml")
    (file := tmp_path / "config.yaml").write_text(original)

    assert import_llama_swap(file, {}).config["models"] == tomllib.loads(shown)["models"]

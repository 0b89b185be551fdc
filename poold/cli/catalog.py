"""The commands, and where each lives. A module is imported only when its command runs, to keep --help quick."""

import importlib
import keyword
from typing import NamedTuple

import click
from click.shell_completion import CompletionItem


class Entry(NamedTuple):
    name: str
    module: str
    """In `poold.cli.commands`. It holds a click command under `name`."""
    summary: str


COMMANDS: tuple[Entry, ...] = (
    Entry("status", "status", "Show hosts, GPU memory, models and queues."),
    Entry("models", "models", "Add, change, remove, sleep and wake models."),
    Entry("plan", "plan", "Say where a model would go, or why it is pending."),
    Entry("logs", "history", "Print the logs of a model's engines."),
    Entry("events", "history", "Print what the pool did lately, and why."),
    Entry("workers", "fleet.workers", "List, drain and forget hosts, and lend GPUs."),
    Entry("weights", "fleet.weights", "List, download and remove the weights on the hosts."),
    Entry("keys", "access", "Make, change and revoke API keys, with limits."),
    Entry("splits", "access", "Give weighted models one name."),
    Entry("teams", "spending", "Group keys into teams, with budgets."),
    Entry("usage", "spending", "Show requests, tokens and cost."),
    Entry("batches", "batches", "Run files of requests in the pool's idle time."),
    Entry("connect", "interop.connect", "Print the settings for a coding agent or a chat front end."),
    Entry("export", "definitions", "Print the pool's models, splits and teams as TOML."),
    Entry("apply", "definitions", "Make the pool's definitions those of a file."),
    Entry("import", "interop.importing", "Print a config made from another program's."),
    Entry("simulate", "simulate", "Find how many GPUs a workload needs."),
    Entry("check", "host", "Validate a config file."),
    Entry("reload", "host", "Make the running poold read its config again."),
    Entry("restart", "host", "Restart poold, losing no request and no engine."),
    Entry("doctor", "doctor", "Check this host, and say how to fix what is wrong."),
    Entry("verify", "verify", "Try a model's start, sleep and wake on this host."),
    Entry("stop-engines", "host", "Stop the engines that a dead poold left behind."),
    Entry("store", "host", "Move the manager's state into etcd."),
    Entry("completion", "completion", "Print the shell's completion script."),
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [entry.name for entry in COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for entry in COMMANDS:
            if entry.name == cmd_name:
                module = importlib.import_module(f"poold.cli.commands.{entry.module}")
                command: click.Command = getattr(
                    module, entry.name.replace("-", "_") + "_" * keyword.iskeyword(entry.name)
                )
                return command
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(entry.name, entry.summary) for entry in COMMANDS])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing:
            from poold.domain.checks import did_you_mean, shown

            ctx.fail(f"There is no command {shown(args[0])}.{did_you_mean(args[0], names)}")
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(each.name, help=each.summary) for each in COMMANDS if each.name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

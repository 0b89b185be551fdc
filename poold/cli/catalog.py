"""The commands. Their modules are imported only when one runs, to keep --help quick."""

import click
from click.shell_completion import CompletionItem

COMMANDS = {
    "status": "Show hosts, GPU memory, models and queues.",
    "models": "Add, change, remove, sleep and wake models.",
    "plan": "Say where a model would go, or why it is pending.",
    "logs": "Print the logs of a model's engines.",
    "events": "Print what the pool did lately, and why.",
    "requests": "Search past requests, with their times and the causes of their waits.",
    "report": "Show what the models and GPUs did, with advice.",
    "audit": "Print who has changed what.",
    "workers": "List, drain and forget hosts, and lend GPUs.",
    "invite": "Print the command with which a new host joins.",
    "join": "Join a pool with the token of an invitation.",
    "weights": "List, download and remove the weights on the hosts.",
    "keys": "Make, change and revoke API keys, with limits.",
    "splits": "Give weighted models one name.",
    "teams": "Group keys into teams, with budgets.",
    "people": "List and remove those who have signed in.",
    "login": "Sign the command line in, through the browser.",
    "logout": "End that session.",
    "usage": "Show requests, tokens and cost.",
    "batches": "Run files of requests in the pool's idle time.",
    "connect": "Print the settings for a coding agent or a chat front end.",
    "export": "Print the pool's models, splits and teams as TOML.",
    "apply": "Make the pool's definitions those of a file.",
    "import": "Print a config made from another program's.",
    "simulate": "Find how many GPUs a workload needs.",
    "check": "Validate a config file.",
    "reload": "Make the running poold read its config again.",
    "restart": "Restart poold, losing no request and no engine.",
    "doctor": "Check this host, and say how to fix what is wrong.",
    "verify": "Try a model's start, sleep and wake on this host.",
    "stop-engines": "Stop the engines that a dead poold left behind.",
    "backup": "Write all that the manager keeps into one file.",
    "restore": "Make a backup the manager's store.",
    "store": "Move the manager's state into etcd.",
    "completion": "Print the shell's completion script.",
}


def _commands_beside(name: str) -> tuple[click.Command, ...]:
    """The commands that only call the pool's API load together. The others need much of the daemon."""
    if name in ("check", "reload", "restart", "stop-engines", "store"):
        from poold.cli.commands import host

        return host.check, host.reload, host.restart, host.stop_engines, host.store
    if name in ("doctor", "verify"):
        from poold.cli.commands import doctor, verify

        return doctor.doctor, verify.verify
    if name in ("people", "login", "logout"):
        from poold.cli.commands import people

        return people.people, people.login, people.logout
    if name in ("requests", "report"):
        from poold.cli.commands.reports import commands

        return commands.requests, commands.report
    if name in ("backup", "restore"):
        from poold.cli.commands.fleet import backups

        return backups.backup, backups.restore
    if name in ("invite", "join"):
        from poold.cli.commands.fleet import joining

        return joining.invite, joining.join
    if name == "simulate":
        from poold.cli.commands import simulate

        return (simulate.simulate,)
    from poold.cli.commands import access, batches, completion, definitions, history, models, plan, spending, status
    from poold.cli.commands.fleet import weights, workers
    from poold.cli.commands.interop import connect, importing

    return (
        *(status.status, models.models, plan.plan, history.logs, history.events, workers.workers, weights.weights),
        *(access.keys, access.splits, spending.teams, spending.usage, batches.batches, connect.connect),
        *(history.audit, definitions.export, definitions.apply, importing.import_, completion.completion),
    )


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return next(each for each in _commands_beside(cmd_name) if each.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing:
            from poold.domain.checks import did_you_mean, shown

            ctx.fail(f"There is no command {shown(args[0])}.{did_you_mean(args[0], names)}")
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

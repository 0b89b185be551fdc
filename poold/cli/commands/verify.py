"""`poold verify`."""

import click

from poold.cli.command import on_this_host
from poold.cli.commands.host import call_local_daemon, state_folder, state_option
from poold.cli.exits import Exit
from poold.cli.fields import fields_from, fields_of_source
from poold.cli.output.screen import Screen, table, text
from poold.util.units import GIB
from poold.wire import operations as ops
from poold.wire.verification import CheckResult, Figure, VerifyRequest

_STYLES = {CheckResult.OK: "green", CheckResult.FAILED: "bold red", CheckResult.NOT_CHECKED: "yellow"}


@click.command()
@click.argument("model", required=False)
@click.argument("assignments", metavar="[FIELD=VALUE]...", nargs=-1)
@state_option
@on_this_host
async def verify(
    config_path: str | None, screen: Screen, model: str | None, assignments: tuple[str, ...], state_dir: str | None
) -> None:
    """Start a copy of a model on this host, put it to sleep at each level, wake it, and report what was measured.

    MODEL is the alias of a model on this host, a Hugging Face id or a path. By default it is this host's smallest
    model. No model in use is disturbed. It exits 1 if a step fails.

    \b
      poold verify
      poold verify Qwen/Qwen3-0.6B max_model_len=4096
    """
    changes = fields_from(assignments)
    source = fields_of_source(model) if model and ("/" in model or changes.get("fake")) else None
    with screen.progress() as report:
        report("verifying, which takes as long as a start and two sleeps")
        request = VerifyRequest(model=model, source=source, changes=changes)
        found = await call_local_daemon(state_folder(state_dir, config_path), ops.VERIFY, request)
    checks = [
        (
            each.step,
            text(each.outcome, _STYLES[each.outcome]),
            "" if each.seconds is None else f"{each.seconds:.2f} s",
            each.detail,
        )
        for each in found.checks
    ]
    figures = [
        (each.name, _amount(each.measured, each, CheckResult.NOT_CHECKED), _amount(each.assumed, each, "-"))
        for each in found.figures
    ]
    screen.result(
        found,
        table((), found.setting.items()),
        "",
        table(("STEP", "RESULT", "TIME", ""), checks),
        *(("", table(("FIGURE", "MEASURED", "ASSUMED"), figures)) if figures else ()),
    )
    if not found.passed:
        raise click.exceptions.Exit(Exit.FAILED)


def _amount(value: int | None, figure: Figure, otherwise: str) -> str:
    if value is None:
        return otherwise
    return f"{value / GIB:.2f} GiB" if figure.unit == "bytes" else f"{value:,} {figure.unit}"

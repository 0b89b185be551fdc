"""Models as the terminal shows them."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from poold.cli.fields import spec_fields
from poold.cli.output.screen import ago, moment, state, table, text
from poold.domain import codec
from poold.domain.gpus import label
from poold.models.activity import activity_of
from poold.models.instance import InstanceReport
from poold.util.units import gib, plural
from poold.wire.fleet import SpecVersion
from poold.wire.messages import ModelStatus, ModelView, WorkerView
from poold.wire.views import ChangePlan


def place_of(instance: InstanceReport) -> str:
    return " + ".join(
        part.worker_id + (f" {label(part.allocation.devices)}" if part.allocation.devices else "")
        for part in instance.parts
    )


def drains_of(workers: Sequence[WorkerView]) -> Iterator[Text]:
    for worker in workers:
        if worker.drained_until:
            yield text(f"{worker.worker_id} is drained until {moment(worker.drained_until)}.", "yellow")
        for index, until in worker.lent_gpus.items():
            yield text(f"{worker.worker_id} lends GPU {index}{f' until {moment(until)}' if until else ''}.", "yellow")


def level_of(instance: InstanceReport) -> str:
    """In the dashboard's words."""
    return activity_of(instance).replace("sleep", "sleep ")


def model_list(models: Sequence[ModelView]) -> Iterator[RenderableType]:
    if not models:
        yield text("No models. Add one: poold models add org/name", "dim")
        return
    rows = [
        (
            model.alias,
            state(model.status),
            _counted([level_of(each) for each in model.instances]),
            _counted([place_of(each) for each in model.instances]),
            sum(each.inflight_requests for each in model.instances),
            sum(each.queued_requests for each in model.instances),
        )
        for model in models
    ]
    yield table(("MODEL", "STATUS", "LEVEL", "WHERE", "BUSY>", "QUEUED>"), rows)
    if remarks := [remark for model in models for remark in _remarks(model)]:
        yield text("")
        yield from remarks


def model_details(model: ModelView) -> Iterator[RenderableType]:
    yield Text.assemble(text(model.alias, "bold"), " is ", state(model.status))
    if model.error:
        yield text(model.error)
    if model.rolled_back:
        yield text(model.rolled_back, "yellow")
    if model.canary_note:
        yield text(model.canary_note)
    fields = [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in spec_fields(model).items()
        if name != "alias"
    ]
    yield text("")
    yield table((), [("defined by", " and ".join(model.sources) or "its worker"), *fields])
    for instance in model.instances:
        yield text("")
        yield text(f"Instance {instance.id} on {place_of(instance)}", "bold")
        yield table((), [(name, value) for name, value in _facts(instance) if value])
        yield from (text(f"  | {line}", "dim") for line in (instance.log_excerpt or "").splitlines())


def history_table(versions: Sequence[SpecVersion]) -> RenderableType:
    rows = []
    before: dict[str, Any] = {"alias": versions[0].spec.alias}
    for each in versions:
        fields = codec.write_briefly(each.spec) | ({"commit": each.commit[:10]} if each.commit else {})
        changes = [
            f"{name}={json.dumps(fields[name], ensure_ascii=False)}" if name in fields else f"unset {name}"
            for name in before | fields
            if before.get(name) != fields.get(name) and (name != "commit" or each.commit)
        ]
        unseen = "an update" if "commit" in before and not each.commit else "a secret"
        ran = "yes" if each.has_run else "no"
        rows.append((each.version, moment(each.changed_at), each.changed_by, ran, " ".join(changes) or unseen))
        before = fields
    return table(("VERSION>", "WHEN", "BY", "RAN", "CHANGE"), rows)


def change_plan(planned: ChangePlan) -> Iterator[RenderableType]:
    for each in planned.changes:
        yield f"{each.field}: {' -> '.join(json.dumps(side, ensure_ascii=False) for side in (each.old, each.new))}"
    for instances, fate in ((planned.replaced, "restart"), (planned.removed, "stop")):
        if instances:
            yield f"{plural(len(instances), 'instance')} would {fate}."
    yield text(planned.plan.reason, "green" if planned.plan.fits else "yellow")
    yield from (text(each, "yellow") for each in planned.plan.warnings)


def next_step(model: ModelView) -> str:
    alias = shlex.quote(model.alias)
    if model.status is ModelStatus.PENDING or not model.instances:
        return f"`poold plan {alias}` says why, for each host."
    if model.is_on_trial and model.status is ModelStatus.RUNNING:
        return f"Correct it with `poold models set {alias}`, or go back with `poold models rollback {alias}`."
    if not any(each.log_excerpt or each.crashes for each in model.instances):
        return f"Change it with `poold models set {alias}`, or try again with `poold models load {alias}`."
    return f"`poold logs {alias}` has the engine's log, and `poold models load {alias}` tries again."


def _remarks(model: ModelView) -> Iterator[Text]:
    name = text(f"{model.alias}: ", "bold")
    if model.rolled_back:
        yield Text.assemble(name, text(model.rolled_back, "yellow"))
    if model.canary_note:
        advice = f" `poold models canary {shlex.quote(model.alias)}` compares the two."
        yield Text.assemble(name, text(model.canary_note), text(advice, "dim"))
    if hosts := sorted({each.worker_id for each in model.instances if each.is_open}):
        found = f"Its engine from an older poold is open to every user of {', '.join(hosts)}. "
        advice = f"`poold models restart {shlex.quote(model.alias)}` closes it."
        yield Text.assemble(name, text(found, "yellow"), text(advice, "dim"))
    if model.error:
        has_trouble = model.status is ModelStatus.ERROR or (model.min_replicas and not model.instances)
        yield Text.assemble(name, text(model.error), text(f" {next_step(model)}" if has_trouble else "", "dim"))
    elif doing := next((each.detail for each in model.instances if each.detail and not each.spare), None):
        yield Text.assemble(name, text(doing))
    elif crashes := sum(each.crashes for each in model.instances):
        advice = f"`poold events --model {shlex.quote(model.alias)}` says why."
        found = f"It has crashed {plural(crashes, 'time')} lately, and was restarted. "
        yield Text.assemble(name, text(found), text(advice, "dim"))


def _facts(instance: InstanceReport) -> Iterator[tuple[str, str | int | None]]:
    yield "state", level_of(instance) + (f", {instance.detail}" if instance.detail else "")
    yield "spare", instance.spare and f"since {instance.spare}"
    yield "error", instance.error
    yield "crashes", instance.crashes
    listening = f"port {instance.port}" if instance.port else "on a Unix socket"
    yield "process", f"pid {instance.pid}, {listening}" if instance.pid else None
    for part in instance.parts if instance.members else ():
        yield (
            f"rank {part.member.rank if part.member else 0}",
            f"{place_of(part)}, {level_of(part)}, pid {part.pid or '-'}",
        )
    yield "engine", instance.engine_version
    yield "commit", instance.revision
    yield "memory", f"holds {gib(instance.held_bytes)}; {instance.allocation.sums}"
    yield "requests", f"{instance.inflight_requests} of {instance.capacity} running, {instance.queued_requests} queued"
    yield "paused", instance.paused_requests
    yield "last used", ago(instance.last_used)
    yield "first token", f"{instance.ttft_avg:.3f} s on average" if instance.ttft_avg else None
    yield "whole reply", f"{instance.e2e_avg:.3f} s on average" if instance.e2e_avg else None


def _counted(words: Sequence[str]) -> str | None:
    return ", ".join(word if count == 1 else f"{word} ({count})" for word, count in Counter(words).items()) or None

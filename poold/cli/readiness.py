"""Waits for a model to come up, and shows how that goes."""

import asyncio
import math
import time
from collections.abc import Callable, Collection

import click

from poold.cli.client import Pool, is_outage
from poold.cli.exits import Exit, Failed
from poold.cli.output.model_views import level_of, next_step, place_of
from poold.cli.output.screen import Screen
from poold.domain.errors import PoolError
from poold.models.instance import InstanceReport, Status
from poold.wire import operations as ops
from poold.wire.messages import ByAlias, ModelStatus, ModelView

_POLL_S = 0.2
# A pending model is given a moment, since a leaving instance may be about to free its room.
_PENDING_TIMEOUT_S = 2
_OUTAGE_TIMEOUT_S = 60


def wait_options(command: Callable[..., None]) -> Callable[..., None]:
    """The last arguments of `until_ready`."""
    click.option("--timeout", type=float, metavar="SECONDS", help="Wait no longer than this.")(command)
    return click.option("--no-wait", is_flag=True, help="Return as soon as the pool has accepted it.")(command)


async def until_ready(
    pool: Pool, screen: Screen, model: ModelView, no_wait: bool, timeout: float | None, old: Collection[str] = ()
) -> None:
    """`old` are the instances that must have been replaced."""
    for warning in model.warnings:
        screen.note(warning)
    is_due = model.status is not ModelStatus.STOPPED and (model.min_replicas or model.instances)
    if no_wait or not is_due:
        screen.result(model, f"{model.alias} is {model.status}. {model.error or ''}".strip())
        return
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    moved_at, version = time.monotonic(), model.version
    with screen.progress() as report:
        while True:
            try:
                model = await pool.call(ops.GET_MODEL, ByAlias(model.alias))
            except PoolError as error:
                if not is_outage(error) or time.monotonic() > min(deadline, moved_at + _OUTAGE_TIMEOUT_S):
                    raise
                report("waiting for poold to answer again")
            else:
                if model.rolled_back and model.version > version:
                    screen.result(model)
                    raise Failed(model.rolled_back)
                failed = _failed(model, old)
                if _is_moving(model):
                    moved_at = time.monotonic()
                stuck = time.monotonic() - moved_at > _PENDING_TIMEOUT_S
                # The pool is about to go back to the last spec that ran, and then says why.
                if (failed and not model.is_on_trial) or stuck or _is_ready(model, old) or time.monotonic() > deadline:
                    break
                report(f"{model.alias}: {_doing(model)}")
            await asyncio.sleep(_POLL_S)
    _conclude(screen, model, old)


def _conclude(screen: Screen, model: ModelView, old: Collection[str]) -> None:
    if _is_ready(model, old):
        places = ", ".join(f"{place_of(each)} ({level_of(each)})" for each in model.instances)
        screen.result(model, f"{model.alias} is ready on {places}.")
        return
    screen.result(model)
    if failed := _failed(model, old):
        excerpt = "".join(f"  | {line}\n" for line in (failed.log_excerpt or "").splitlines())
        still = "Its other engines serve on. " if model.status is ModelStatus.RUNNING else ""
        raise Failed(f"{model.alias} failed on {place_of(failed)}: {failed.error}\n{excerpt}{still}{next_step(model)}")
    if model.status is ModelStatus.ERROR:
        raise Failed(f"{model.alias} cannot start: {model.error}\n{next_step(model)}")
    if _is_moving(model):
        raise Failed(f"{model.alias} is not ready yet, and carries on: {_doing(model)}.", Exit.NOT_YET)
    why = model.error or "The pool has no room for the next step."
    if model.status is ModelStatus.RUNNING:
        message = f"{model.alias} serves as it did, and gets its new engines when there is a place for them: {why}"
        raise Failed(f"{message}\n{next_step(model)}", Exit.NOT_YET)
    advice = f"It stays in the pool, and starts when it can. {next_step(model)}"
    raise Failed(f"{model.alias} is {model.status}: {why}\n{advice}", Exit.NOT_YET)


def _failed(model: ModelView, old: Collection[str]) -> InstanceReport | None:
    """The first failed instance. One that is about to be replaced is ignored, since it failed with the old spec."""
    replaced = {*old, *(each.replaces for each in model.instances)}
    return next((each for each in _awaited(model) if each.status is Status.ERROR and each.id not in replaced), None)


def _awaited(model: ModelView) -> list[InstanceReport]:
    """A spare may wait long for its start, and the model serves without it."""
    return [each for each in model.instances if not each.spare or each.status is Status.RUNNING or each.leaving]


def _is_moving(model: ModelView) -> bool:
    return model.status is ModelStatus.STARTING or any(
        each.status is Status.STARTING or each.leaving or _is_changing_adapters(each, model) for each in _awaited(model)
    )


def _is_changing_adapters(instance: InstanceReport, model: ModelView) -> bool:
    """A sleeper gets them as it wakes. An adapter that has failed is about to be rolled back."""
    return instance.awake and (instance.adapters_pending or bool(instance.adapter_error and model.is_on_trial))


def _is_ready(model: ModelView, old: Collection[str]) -> bool:
    return (
        len(_awaited(model)) >= max(model.min_replicas, 1)
        and not model.misplaced
        and not any(_is_changing_adapters(each, model) for each in model.instances)
        and all(each.launch_hash == model.wanted_launch_hash for each in model.instances)
        and all(each.status is Status.RUNNING and each.id not in old for each in _awaited(model))
    )


def _doing(model: ModelView) -> str:
    steps = [
        f"{each.detail or each.status.lower()} on {place_of(each)}"
        + (f". Last time: {each.error}" if each.error else "")
        for each in model.instances
        if each.status is not Status.RUNNING
    ]
    steps += [
        f"changing adapters on {place_of(each)}" for each in model.instances if _is_changing_adapters(each, model)
    ]
    return "; ".join(steps) or model.error or "finding a place"

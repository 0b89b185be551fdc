"""Judges a changed spec, from the API or from a file: whether it can run, whether it has, and what to go back to.

A version is on trial from its change until an engine has served it, if there is an earlier one that has run.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve

from poold.domain import codec
from poold.domain.errors import PoolError, invalid
from poold.domain.models.spec import LAUNCH_FIELDS
from poold.manager.scheduling.placement import Site, Survey, never_fits
from poold.manager.state.records import ModelRecord, needs_new_engine
from poold.models.instance import InstanceReport, Status
from poold.models.spec import ModelSpec

_ABSENT: Any = object()
# Beside a change of the engine, these may be part of it: the new path is on the new host.
_PLACEMENT_FIELDS = frozenset({"worker_id", "labels"})


def why_cannot_run(old: ModelSpec | None, new: ModelSpec, survey: Survey, sites: Collection[Site]) -> PoolError | None:
    """What can be known before an engine is touched. Give no `sites` while some worker has yet to report."""
    changed = [name for name, source in new.loras.items() if not old or old.loras.get(name) != source]
    if changed and old and old.base_hash() == new.base_hash() and survey.problem and not survey.may_pass:
        return invalid(survey.problem.replace("; the model starts once it is there", ""), "loras")
    if why := next(filter(None, map(survey.facts.bad_adapters.get, changed)), None):
        return invalid(why, "loras")
    return never_fits(new, survey, sites)


def why_roll_back(
    record: ModelRecord, own: Sequence[InstanceReport], survey: Callable[[], Survey | None], sites: Collection[Site]
) -> str | None:
    """A change from a file gets the API's checks here, before any engine is touched."""
    if (fallback := with_findings(record, own).fallback) is None:
        return None
    if any(map(record.is_run_by, own)) or (found := survey()) is None:
        return why_given_up(record, own)
    error = why_cannot_run(fallback.spec, record.spec, found, sites)
    return error.message if error else None


def why_given_up(record: ModelRecord, own: Sequence[InstanceReport]) -> str | None:
    """Why an engine of this version has failed for good, whether or not older ones still serve."""
    for each in filter(record.is_run_by, own):
        if each.adapter_error:
            return each.adapter_error
        if each.status is Status.ERROR and not each.spare:
            why = each.error or "Its engine failed."
            # The rollback removes the instance, and with it the way to its log.
            last_line = (each.log_excerpt or "").strip().rpartition("\n")[2].strip()
            logged = "" if last_line in why else f" Its log ends with: {last_line}"
            others = (
                "The old engines serve on. " if any(other.pid for other in own if not record.is_run_by(other)) else ""
            )
            return others + why + logged
    return None


def with_findings(record: ModelRecord, instances: Sequence[InstanceReport]) -> ModelRecord:
    """The record with what its instances show about it, or the same object if they show nothing new."""
    present = [each for each in instances if record.is_run_by(each)]
    found = {
        "level2_failed": record.level2_failed
        or any(each.level2_failed and each.launch_hash == record.launch_hash for each in instances),
        "has_run": record.has_run or any(map(_has_run, present)),
        "commit": record.commit
        or next((each.revision for each in present if each.revision and not each.leaving), None),
    }
    changed: dict[str, Any] = {name: value for name, value in found.items() if value != getattr(record, name)}
    if not record.has_run and record.earlier and not (last := record.earlier[-1]).has_run:
        # The change may have come before the news that the version before it runs.
        wanted = last.spec.launch_hash(), last.generation
        if ran := next(
            (each for each in instances if (each.launch_hash, each.generation) == wanted and _has_run(each)), None
        ):
            changed["earlier"] = *record.earlier[:-1], evolve(last, has_run=True, commit=last.commit or ran.revision)
    return evolve(record, **changed) if changed else record


def without_failed_edit(record: ModelRecord) -> ModelSpec:
    """The last spec that ran, with the edits that came after the failed one.

    What those edits changed about the engine's start goes back too, since nothing shows which of them is at fault.
    """
    assert record.fallback
    good, history = record.fallback.spec, record.history
    kept = codec.write(good)
    for place in range(history.index(record.fallback) + 1, len(history)):
        before, after = history[place - 1], history[place].spec
        # A file still holds its failed edit after a rollback. What it has changed since then is a later edit.
        tried = (each for each in reversed(history[:place]) if not each.has_run)
        before = next((each for each in tried if each.spec.launch_hash() == after.launch_hash()), before)
        is_relaunch = needs_new_engine(before.spec, after)
        if not (is_relaunch and before.has_run):
            old, new = codec.write(before.spec), codec.write(after)
            for name in new.keys() - LAUNCH_FIELDS - (_PLACEMENT_FIELDS if is_relaunch else set()):
                kept[name] = _replayed(kept[name], old[name], new[name])
    if whole := _launched_like(good, kept):
        return whole
    # Some later edit makes sense only beside the failed one. Two rounds let one field wait for another.
    for name in [*kept] * 2:
        good = _launched_like(good, codec.write(good) | {name: kept[name]}) or good
    return good


def _replayed(onto: Any, old: Any, new: Any) -> Any:
    """`onto`, changed as `old` was changed into `new`. A table is changed entry by entry."""
    if old == new:
        return onto
    if not all(isinstance(each, dict) for each in (onto, old, new)):
        return new
    entries = {name: _replayed(*(each.get(name, _ABSENT) for each in (onto, old, new))) for name in onto | new}
    return {name: value for name, value in entries.items() if value is not _ABSENT}


def _launched_like(good: ModelSpec, fields: dict[str, Any]) -> ModelSpec | None:
    with suppress(PoolError):
        if (spec := codec.read(fields, ModelSpec)).launch_hash() == good.launch_hash():
            return spec
    return None


def _has_run(instance: InstanceReport) -> bool:
    has_served = bool(instance.awake or instance.asleep or instance.start_s or instance.warm_up_path)
    return (
        instance.status is Status.RUNNING and has_served and not (instance.adapters_pending or instance.adapter_error)
    )

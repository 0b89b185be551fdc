"""Turns one instance that spans hosts into an assignment for each, and their reports back into one."""

from collections.abc import Iterable

from attrs import evolve

from poold.manager.scheduling.placement import Offer
from poold.models.instance import Assignment, GroupMember, InstanceReport, MemberReport, Status


def assignments_for(assignment: Assignment, offer: Offer) -> dict[str, Assignment]:
    """By worker, with rank 0 first."""
    if not offer.others:
        return {offer.site.id: assignment}
    parts = (offer, *offer.others)
    group = GroupMember(
        group=assignment.id, rank=0, hosts={each.site.id: each.site.report.worker_url for each in parts}
    )
    return {
        part.site.id: evolve(
            evolve(assignment, warm=False, urgent=False, replaces=None) if rank else assignment,
            id=group.id_of(rank),
            allocation=evolve(assignment.allocation, devices=part.fit.devices),
            member=evolve(group, rank=rank),
        )
        for rank, part in enumerate(parts)
    }


def joined(reports: Iterable[InstanceReport]) -> list[InstanceReport]:
    """A group is shown by its rank 0 or, if that is gone, by the lowest rank that is left."""
    alone: list[InstanceReport] = []
    groups: dict[str, dict[int, InstanceReport]] = {}
    for each in reports:
        if each.member:
            groups.setdefault(each.member.group, {})[each.member.rank] = each
        else:
            alone.append(each)
    return alone + [_join(dict(sorted(parts.items()))) for parts in groups.values()]


def is_whole(instance: InstanceReport) -> bool:
    staying = sum(each.status not in (Status.STOPPING, Status.STOPPED) for each in instance.members)
    return instance.member is None or staying == len(instance.member.hosts)


def _join(parts: dict[int, InstanceReport]) -> InstanceReport:
    first, *others = parts.values()
    members = tuple(
        MemberReport(
            id=each.id,
            worker_id=each.worker_id,
            rank=rank,
            gpu_id=each.gpu_id,
            devices=each.allocation.devices,
            pid=each.pid,
            status=each.status,
            sleep_level=each.sleep_level,
            held_bytes=each.held_bytes,
        )
        for rank, each in parts.items()
    )
    stranded = next((each for each in parts.values() if each.stranded), None)
    return evolve(
        first,
        members=members,
        status=Status.STARTING if first.follows and not first.leaving else first.status,
        stranded=stranded is not None,
        error=first.error or (stranded.error if stranded else None),
        rivals=tuple(rival for each in parts.values() for rival in each.rivals),
        # Any member that lacks a change makes the whole instance lack it.
        spec_hash=first.spec_hash if all(each.spec_hash == first.spec_hash for each in others) else "",
    )

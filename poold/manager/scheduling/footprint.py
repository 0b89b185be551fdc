"""How much memory one replica of a model takes while it is awake."""

from collections.abc import Iterable, Mapping

from poold.domain.gpus import DeviceKind
from poold.domain.models.facts import ModelFacts
from poold.manager.scheduling.placement import Site
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.sizing.sizer import Sizer, Squeeze, device_counts


def bytes_given(instance: InstanceReport, sites: Mapping[str, Site]) -> int:
    """The hosts of an instance that spans several have equal devices."""
    allocation, site = instance.allocation, sites.get(instance.worker_id)
    devices = (each for each in (site.report.gpu_info if site else ()) if each.index in allocation.devices)
    return sum(each.share(allocation.fraction) for each in devices) * max(len(instance.members), 1)


def bytes_expected(spec: ModelSpec, facts: ModelFacts, sites: Iterable[Site]) -> int:
    """On the largest devices that it may use, if they were empty. This is much cheaper than a placement."""
    places = ((each, site.report) for site in sites if not site.mismatch(spec) for each in site.report.gpu_info)
    largest = max(places, key=lambda at: (at[0].kind is not DeviceKind.CPU, at[0].total_bytes), default=None)
    if largest is None:
        return 0
    device, host = largest
    room = device.total_bytes - host.reserve_bytes
    for count in device_counts(spec, facts, len(host.gpu_info), on_cpu=device.kind is DeviceKind.CPU):
        if (sizer := Sizer(spec, facts, device, count, Squeeze.CONTEXT)).fits(room):
            break
    return sizer.share(room) * sizer.count * spec.hosts

"""tsc checks the dashboard's scripts against these types, so they must be what the daemon sends."""

import re

from attrs import fields_dict

from poold.domain.events import PoolEvent
from poold.domain.gpus import Device
from poold.wire.messages import WorkerView
from poold.wire.views import InstanceSummary, ModelSummary
from tests.support.pool import ROOT


def test_the_dashboard_declares_only_fields_that_are_sent():
    text = (ROOT / "poold/dashboard/types.d.ts").read_text()
    declared = dict(re.findall(r"interface (\w+) \{(.*?)\n\}", text, re.S))
    for sent in (Device, WorkerView, InstanceSummary, ModelSummary, PoolEvent):
        assert set(re.findall(r"(\w+):", declared[sent.__name__])) <= set(fields_dict(sent))

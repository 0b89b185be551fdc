"""The operations on splits."""

from collections.abc import Iterable

from attrs import asdict

from poold.domain.checks import did_you_mean
from poold.domain.errors import Code, PoolError, invalid
from poold.manager.api.doubts import Doubts, first_few
from poold.manager.cluster.controller import Controller
from poold.manager.state.definitions import check_not_from_a_file, holder_of, name_clash, put_by_api
from poold.manager.state.registry import Change, Registry
from poold.wire import messages as m


class Splits:
    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._controller = controller

    async def put(self, request: m.SplitView) -> m.SplitView:
        registry, split = self._registry, request.defined()

        def plan() -> Iterable[Change]:
            yield put_by_api(registry, registry.splits, split, request.version)
            if (held := registry.splits.get(split.name)) and held.defined == split:
                return
            if clash := name_clash(registry, split):
                raise clash
            for target in split.targets:
                if target in registry.splits:
                    raise invalid(f"targets names the split {target!r}. Name that split's models instead.", "targets")
                if target not in self._controller.fleet.models() and not holder_of(registry, target):
                    message = f"targets names {target!r}, which is no model.{did_you_mean(target, registry.models)}"
                    raise PoolError(Code.MODEL_NOT_FOUND, message, param="targets")

        await registry.edit(plan)
        return self._view(split.name)

    async def list_splits(self, _: m.Nothing) -> m.SplitList:
        splits, doubts = tuple(map(self._view, sorted(self._registry.splits))), Doubts(self._registry, self._controller)
        warnings = first_few(each for split in splits for each in doubts.about_split(split))
        files = {name: self._registry.files_among(each.sources) for name, each in self._registry.splits.items()}
        return m.SplitList(splits, warnings, {name: each for name, each in files.items() if each})

    async def delete(self, request: m.ByName) -> m.Done:
        splits = self._registry.splits

        def plan() -> Iterable[Change]:
            check_not_from_a_file(self._registry, request.name, splits.existing(request.name).sources)
            yield splits.change(request.name, None)

        await self._registry.edit(plan)
        return m.Done(message=f"{request.name} is deleted.")

    def _view(self, name: str) -> m.SplitView:
        record = self._registry.splits[name]
        return m.SplitView(**asdict(record.defined, recurse=False), version=record.version)

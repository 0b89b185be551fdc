"""Finds a model's context, capabilities and size without waking it."""

from attrs import evolve

from poold.domain.models.facts import ModelFacts
from poold.domain.models.profile import Profile, common
from poold.manager.cluster.fleet import Fleet
from poold.manager.cluster.surveyor import Surveyor
from poold.manager.scheduling.footprint import bytes_expected, bytes_given
from poold.manager.scheduling.placement import place
from poold.manager.state.records import ModelRecord
from poold.models.instance import InstanceReport


class Profiles:
    def __init__(self, fleet: Fleet, surveyor: Surveyor) -> None:
        self._fleet = fleet
        self._surveyor = surveyor
        self._last: dict[str, tuple[str, Profile]] = {}
        """By alias, each with the launch hash for which it holds."""
        self.awake_bytes: dict[str, int] = {}
        """By alias: the memory of one replica."""

    def of(self, alias: str, record: ModelRecord | None, instances: list[InstanceReport]) -> Profile:
        """Instances know best. A model that has none is known from its last ones, or else from its files."""
        # An instance that could not read its files knows nothing, and must not hide what the others know.
        staying = [each for each in instances if each.profile and not each.leaving]
        reported = [each.profile for each in [each for each in staying if each.warm_up_path] or staying if each.profile]
        if staying:
            self.awake_bytes[alias] = bytes_given(staying[-1], self._fleet.sites)
        elif record is None:
            self.awake_bytes.pop(alias, None)
        if record is None:
            self._last.pop(alias, None)
            return common(reported)
        launch_hash, profile = self._last.get(alias, ("", Profile(is_awaited=True)))
        if reported:
            launch_hash, profile = record.launch_hash, common(reported)
        elif launch_hash != record.launch_hash:
            launch_hash, profile = self._from_files(record, is_first=profile.is_awaited)
        self._last[alias] = launch_hash, profile
        spec = record.spec
        return evolve(profile, capabilities=spec.capabilities) if spec.capabilities else profile

    def _from_files(self, record: ModelRecord, *, is_first: bool) -> tuple[str, Profile]:
        spec = record.spec
        survey = self._surveyor.known(spec)
        facts = survey.facts if survey else ModelFacts()
        self.awake_bytes[spec.alias] = bytes_expected(spec, facts, self._fleet.sites.values())
        if survey is None or not survey.facts.weights_bytes:
            guessed = spec.profile(ModelFacts(task="chat" if spec.fake else ""), None)
            is_unread = survey is None or (spec.files.exists and not self._fleet.sites)
            return "", evolve(guessed, is_awaited=is_first and is_unread)
        best = place(spec, survey, self._fleet.sites.values(), ()).best
        return record.launch_hash, spec.profile(survey.facts, best and best.fit.allocation.max_model_len)

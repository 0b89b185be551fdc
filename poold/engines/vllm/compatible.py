"""What vLLM and the fake engine have in common."""

from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec
from attrs import evolve

from poold.domain.endpoints import RESPONSES
from poold.domain.errors import invalid
from poold.domain.failures import EngineFailure, Remedy
from poold.domain.inference import Answer, Call
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.profile import of_task
from poold.domain.models.spec import Spec
from poold.engines.base import Command, Engine, MemoryUse, Rendezvous
from poold.engines.control import Control
from poold.engines.flags import is_given, value_of
from poold.engines.overflow import Overflow
from poold.engines.vllm import flags, install, overflow
from poold.engines.vllm.adapters import DEFAULT_RANK, bad_adapters, rank_for
from poold.engines.vllm.command import MOST_SEQUENCES, default_flags, guarded_command, member_command
from poold.engines.vllm.control import TASKS, VllmControl
from poold.engines.vllm.log import diagnose, memory_use
from poold.engines.vllm.names import Flag
from poold.engines.vllm.parsers import parser_flags, parses_tools, with_parsers
from poold.engines.vllm.sizing.facts import facts_of
from poold.engines.vllm.sizing.remedies import AS_LONG_AS_FITS, FIT_CONTEXT, remedy_for
from poold.util.threads import in_own_thread
from poold.weights.files import ModelFiles, read_files
from poold.weights.folder import Rigour
from poold.weights.source import ModelSource, Progress

_USUAL_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral", "pt")
_PINS_EXACTLY_FROM = (0, 35)
# An older vLLM may ignore the mode of a sleep, and abort the requests.
_PAUSES_FROM = (0, 32)
# An older vLLM may answer from the prefixes that an earlier adapter of the same name has cached.
_CHANGES_ADAPTERS_FROM = (0, 32)


class VllmCompatible(Engine):
    """A server with vLLM's routes, flags and log."""

    socket_flag = Flag.UDS
    takes_spares = True

    @classmethod
    def files(cls, spec: Spec) -> ModelSource:
        is_usual = (value_of(spec.args, Flag.LOAD_FORMAT) or "auto").lower() in _USUAL_LOADERS
        return evolve(
            super().files(spec),
            revision=spec.revision or value_of(spec.args, Flag.REVISION),
            cache_dir=value_of(spec.args, Flag.DOWNLOAD_DIR),
            rigour=Rigour.FULL if is_usual else Rigour.NONE,
            draft=flags.draft_model(spec.args),
        )

    @classmethod
    def sleeps(cls, spec: Spec) -> bool:
        return True

    @classmethod
    def pins_exactly(cls, version: str | None) -> bool:
        return install.release_of(version) >= _PINS_EXACTLY_FROM

    @classmethod
    def slots_at_start(cls, spec: Spec) -> int | None:
        return None if is_given(spec.args, Flag.MAX_NUM_SEQS) else min(cls.slots(spec), MOST_SEQUENCES)

    @classmethod
    def overflow_in(cls, message: str) -> Overflow | None:
        return overflow.overflow_in(message)

    @classmethod
    def start_measures(cls, spec: Spec) -> bool:
        return not flags.cache_bytes(spec.args)

    @classmethod
    def capabilities(
        cls, spec: Spec, facts: ModelFacts, answered: str | None, remedies: Mapping[str, str]
    ) -> tuple[str, ...]:
        # Of a model whose files have not been read, only its flags tell.
        tools = parses_tools(
            spec, facts if spec.fake or facts.weights_bytes else evolve(facts, needs_tool_parser=True), remedies
        )
        reasoning = facts.thinks or is_given([*spec.args, *parser_flags(spec, facts, remedies)], Flag.REASONING_PARSER)
        task = TASKS.get(answered, "") if answered else facts.task
        return of_task(task, tools=tools, reasoning=reasoning, vision=facts.sees_images)

    def can_pause(self, version: str | None) -> bool:
        return install.release_of(version) >= _PAUSES_FROM

    async def flags_for(
        self, spec: Spec, facts: ModelFacts, allocation: Allocation, remedies: Mapping[str, str], seed: int
    ) -> list[str]:
        given = *await in_own_thread(flags.in_config_file, spec.args), *spec.args
        chosen = *parser_flags(spec, facts, remedies), *_rank_flag(spec, facts.adapter_rank)
        defaults = default_flags(given, allocation.max_requests or self.slots(spec), facts.task, seed)
        # It wins over a branch in args. vLLM also reloads its weights from this commit.
        revision = (Flag.REVISION, spec.revision) if spec.revision else ()
        return [*chosen, *defaults, *revision]

    def lacks_route(self, answer: Answer) -> bool:
        # An unknown model gets 404 too, but with an error of vLLM's own.
        return answer.status == 404 and (answer.body or b"").startswith(b'{"detail"')

    def member_command(self, command: Command, spec: Spec, allocation: Allocation, place: Rendezvous) -> Command:
        return member_command(command, spec, allocation, place, self.parallelism(spec).groups)

    def takes_key(self, spec: Spec, *, on_socket: bool) -> bool:
        return not on_socket

    def with_key(self, command: Command, key: str) -> Command:
        return guarded_command(command, key)

    def can_change_adapters(self, spec: Spec, version: str | None) -> bool:
        return install.release_of(version) >= _CHANGES_ADAPTERS_FROM and flags.has_one_server(spec.args)

    async def check_call(self, call: Call, spec: Spec, facts: ModelFacts, remedies: Mapping[str, str]) -> None:
        # On its other routes, vLLM itself refuses such a request.
        is_at_risk = call.endpoint is RESPONSES and not parses_tools(spec, facts, remedies)
        if is_at_risk and _forces_a_tool(await call.options()):
            message = f"{spec.alias!r} runs without a tool parser, so it cannot be made to call a tool."
            raise invalid(f"{message} Set its tool_parser, or leave out tool_choice.", "tool_choice")

    def memory_use(self, log: str, remedies: Mapping[str, str]) -> MemoryUse:
        return evolve(memory_use(log), fraction=float(remedies.get(Flag.GPU_MEMORY_UTILIZATION, 0)) or None)

    def control(self, spec: Spec, url: str, session: aiohttp.ClientSession) -> Control:
        return VllmControl(spec.alias, url, session)

    def diagnose(self, log: str) -> EngineFailure | None:
        return diagnose(log)

    def remedy_for(self, spec: Spec, failure: EngineFailure) -> Remedy | None:
        return remedy_for(spec, failure)

    def corrected_allocation(self, allocation: Allocation, remedies: Mapping[str, str]) -> Allocation:
        if Flag.GPU_MEMORY_UTILIZATION in remedies:
            # The size was worked out for a larger share.
            allocation = evolve(allocation, cache_bytes=None)
        return evolve(allocation, max_model_len=AS_LONG_AS_FITS) if FIT_CONTEXT in remedies.items() else allocation

    def corrected_command(self, command: Command, remedies: Mapping[str, str]) -> Command:
        missing = {flag: value for flag, value in remedies.items() if value_of(command.argv, flag) != value}
        return super().corrected_command(command, missing)

    async def _facts(
        self, spec: Spec, files: ModelFiles, package: install.Package, progress: Progress | None
    ) -> ModelFacts:
        """With `progress`, a draft model is downloaded too."""
        source = self.files(spec)
        draft = await read_files(source.of_draft(), self.environ, progress) if source.draft else None
        rank = rank_for(spec, files)
        facts = facts_of(files, (*spec.args, *_rank_flag(spec, rank)), draft, has_adapters=bool(spec.loras))
        return evolve(
            with_parsers(facts, spec, files, package),
            engine_version=package.version,
            commit=files.commit,
            missing_bytes=files.missing_bytes + (draft.missing_bytes if draft else 0),
            adapter_rank=rank,
            bad_adapters=bad_adapters(spec, files),
        )


def _rank_flag(spec: Spec, rank: int) -> list[str]:
    is_needed = spec.loras and rank > DEFAULT_RANK and not is_given(spec.args, Flag.MAX_LORA_RANK)
    return [Flag.MAX_LORA_RANK, str(rank)] if is_needed else []


class _ToolChoice(msgspec.Struct):
    tool_choice: str | dict[str, Any] | None = None


def _forces_a_tool(body: bytes) -> bool:
    try:
        choice = msgspec.json.decode(body, type=_ToolChoice).tool_choice
    except (ValueError, RecursionError):
        return False
    return choice.get("mode") != "auto" if isinstance(choice, dict) else choice == "required"

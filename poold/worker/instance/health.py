"""Decides whether a running engine is dead, is hung, or answers wrongly."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from poold.domain.failures import EngineFailure
from poold.engines.control import Control, Probe
from poold.launchers.base import RunningEngine
from poold.net.client.upstream import Upstream
from poold.util.tasks import first_of, within
from poold.worker.instance.driver import EngineExited
from poold.worker.instance.record import InstanceRecord

HEALTH_TIMEOUT_S = 2
_UNHEALTHY_RETRY_S = 0.5
_CATCH_UP_CHECK_S = 5
_START_RETRY_S = 0.2


async def until_healthy(
    running: RunningEngine, record: InstanceRecord, control: Control, why_not: Callable[[str], None]
) -> None:
    """`why_not` is told what is still lacking."""
    address, spec = record.engine.address, record.assignment.spec
    # A server that needs a stop command is not among its command's processes, and may be behind a forwarded port.
    if not spec.stop_command or spec.image:
        hint = "; its command must pass {port} to the server" if spec.command else ""
        why_not("" if address.socket else f"It did not listen on {address.host}:{address.port}{hint}.")
        await running.until_listening(address)
    why_not(f"It did not answer {spec.health_path}.")
    while not await control.healthy():
        why_not(control.why_unhealthy)
        await asyncio.sleep(_START_RETRY_S)
    why_not("")


async def check_health(control: Control) -> None:
    # A busy engine may answer slowly. `check_progress` decides whether it is hung.
    with suppress(TimeoutError):
        if not await within(control.healthy(), HEALTH_TIMEOUT_S):
            raise EngineExited


async def check_progress(control: Control, probe: Probe | None, upstream: Upstream, timeout_s: float) -> bool:
    """Raise if the engine neither answers nor works for `timeout_s`. Return whether the probe had to be cancelled.

    A frozen engine still reports that it is healthy, and an overloaded one may not get to a probe in time.
    """
    work_before, reads_before = await _work_done(control), upstream.reads
    unhealthy = False
    try:
        async with asyncio.timeout(timeout_s):
            if probe:
                await control.repeat(probe)
            while not probe and (unhealthy := not await control.healthy()):
                await asyncio.sleep(_UNHEALTHY_RETRY_S)
    except EngineFailure:
        await check_health(control)
    except TimeoutError:
        work = await _work_done(control)
        if work is None or work_before is None:
            # Received bytes are a weaker sign: a broken engine's HTTP server can still send refusals.
            progressed = upstream.reads != reads_before and not unhealthy
        else:
            progressed = work != work_before
        if not progressed:
            symptom = "its health check failed" if unhealthy else "it did no work"
            raise EngineFailure(f"The engine hung: {symptom} for {timeout_s:g} s.") from None
        return True
    return False


async def answers_as_before(control: Control, probe: Probe) -> bool:
    """A wrong answer is asked for again, since one may be chance."""
    if not probe.comparable:
        return True
    return probe.matches(await control.repeat(probe)) or probe.matches(await control.repeat(probe))


async def catch_up(control: Control, probe: Probe) -> bool:
    """After a pause: wait until the resumed requests generate again, and return false if the engine answers wrongly.

    The engine first computes their caches again, and gets to the probe after that. If they leave no room for the
    probe, their own tokens are the sign.
    """

    async def ask() -> bool:
        return probe.matches(await control.repeat(probe)) or await answers_as_before(control, probe)

    async def watch_tokens() -> bool:
        tokens = before = await control.tokens_generated()
        while tokens == before:
            await asyncio.sleep(_CATCH_UP_CHECK_S)
            tokens = await control.tokens_generated()
        return True

    return await first_of(ask(), watch_tokens())


async def _work_done(control: Control) -> float | None:
    with suppress(TimeoutError):
        return await within(control.work_done(), HEALTH_TIMEOUT_S)
    return None

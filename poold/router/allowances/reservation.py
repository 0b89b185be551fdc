"""What one request takes from its meters: reserved before the work, and settled after it."""

import math
import time
from collections.abc import Sequence

from poold.domain.errors import Code, PoolError
from poold.domain.quotas import COST, RPM, TOKENS, TPM, renewal, today
from poold.router.allowances.leases import Leases
from poold.router.allowances.meter import NOTHING, Meter

# A request waits for a rate only while the requests that have reserved it keep ending.
_LONGEST_STANDSTILL_S = 30
_RECHECK_S = 0.25
# Background work leaves this part of an allowance to clients.
_KEPT_FOR_CLIENTS = 0.5
_BACKGROUND_RETRY_S = 0.1
# A batch line's charge is stored with its result, within this time.
_IN_TRANSIT_S = 3
_NOUNS = {RPM: "requests", TPM: "tokens"}
_HEADERS = {
    unit: b"x-ratelimit-limit-@: %d\r\nx-ratelimit-remaining-@: %d\r\nx-ratelimit-reset-@: %.3fs\r\n".replace(
        b"@", noun.encode()
    )
    for unit, noun in _NOUNS.items()
}

Needs = dict[str, tuple[float, float]]
"""By unit: what is used at once, and what is reserved until the request ends."""


class Reservation:
    __slots__ = ("_is_background", "_leases", "_meters", "_needs")

    def __init__(self, leases: Leases, meters: Sequence[Meter], needs: Needs, *, is_background: bool) -> None:
        self._leases = leases
        self._is_background = is_background
        self._meters = meters
        self._needs = needs

    def is_free(self, now: float) -> bool:
        """Whether a client's request can begin at once. This is the quick way, and `wait` knows the exceptions."""
        for meter in self._meters:
            meter.refill(now)
            if meter.free < meter.least or meter.waiting or meter.elsewhere:
                return False
        return not self._is_background

    async def wait(self, patience_s: float) -> None:
        """Wait for requests in flight to end, or for another router to give up a share. Raises `PoolError`."""
        began = self._leases.now()
        meter = self._obstacle(keeps_order=True)
        while meter:
            meter.waiting[self] = max(sum(self._needs[meter.unit]), meter.least), began
            try:
                async with meter.line:
                    following = await self._wait_at(meter, began, patience_s)
            finally:
                del meter.waiting[self]
            meter = following

    def take(self) -> None:
        for meter in self._meters:
            meter.take(*self._needs[meter.unit])

    def settle(self, tokens: int, cost: float) -> None:
        now = self._leases.now()
        used = {RPM: 1, TPM: tokens, TOKENS: tokens, COST: cost}
        for meter in self._meters:
            at_once, reserved = self._needs[meter.unit]
            more = used[meter.unit] - at_once
            if more and self._is_background and not meter.is_rate:
                meter.hold(more, _IN_TRANSIT_S)
                more = 0
            meter.settle(reserved, more, now)

    def headers(self) -> bytes:
        """For each kind of rate, the state of the one with the least left."""
        lines: dict[str, tuple[float, bytes]] = {}
        for meter in self._meters:
            if meter.is_rate:
                limit, left, unit = meter.limit, meter.left, meter.unit
                if unit not in lines or left < lines[unit][0]:
                    lines[unit] = left, _HEADERS[unit] % (limit, max(left + NOTHING, 0), (limit - left) * 60 / limit)
        return b"".join([line for _, line in lines.values()])

    async def _wait_at(self, meter: Meter, began: float, patience_s: float) -> Meter | None:
        while (obstacle := self._obstacle(keeps_order=False)) is meter:
            now = self._leases.now()
            standstill_s = now - max(began, meter.settled_at) if meter.is_rate else 0
            if now - began >= patience_s or standstill_s >= _LONGEST_STANDSTILL_S:
                raise _busy(meter, 5)
            self._leases.ask_for_more(meter)
            await meter.changes.next(_RECHECK_S)
        return obstacle

    def _obstacle(self, *, keeps_order: bool) -> Meter | None:
        """The meter at which the request has to wait, if any. Raises `PoolError` if waiting would not help."""
        lacking, now = [], self._leases.now()
        for meter in self._meters:
            meter.refill(now)
            if self._lacks(meter) or (keeps_order and meter.waiting and any(self._needs[meter.unit])):
                lacking.append(meter)
        if refusals := list(filter(None, map(self._refusal, lacking))):
            raise max(refusals, key=lambda each: each.retry_after_s)
        return lacking[0] if lacking else None

    def _lacks(self, meter: Meter) -> bool:
        if meter.left < meter.least:
            return True
        if self._is_background and meter.is_rate and meter.left - meter.reserved < _spare_of(meter):
            return True
        if self._is_background and not meter.is_rate and meter.reserved > max(meter.free, NOTHING):
            return any(self._needs[meter.unit])
        if meter.free >= meter.least or not any(self._needs[meter.unit]):
            return False
        # A share that is smaller than one request still allows one now and then.
        return not (meter.is_rate and meter.share and not meter.taken and self._leases.is_cut_off)

    def _refusal(self, meter: Meter) -> PoolError | None:
        if meter.left < meter.least:
            return _exhausted(meter, meter.least - meter.left, meter.limit) if meter.is_rate else self._spent(meter)
        if not self._lacks(meter):
            return _busy(meter, _BACKGROUND_RETRY_S) if self._is_background else None
        if self._is_background:
            self._leases.ask_for_more(meter)
            lacking = _spare_of(meter) - meter.left if meter.is_rate else 0
            return _exhausted(meter, lacking, meter.limit) if lacking > 0 else _busy(meter, _BACKGROUND_RETRY_S)
        if self._leases.is_cut_off and (lacking := meter.least + meter.used - meter.share) > 0 and not meter.reserved:
            if meter.is_rate and meter.share:
                return _exhausted(meter, min(lacking, meter.used), meter.share)
            message = (
                f"{_holder(meter)} has used this router's share of its limit, and no manager answers to give more."
            )
            code = Code.RATE_LIMIT_EXCEEDED if meter.is_rate else Code.INSUFFICIENT_QUOTA
            return PoolError(code, message, retry_after_s=5)
        return None

    def _spent(self, meter: Meter) -> PoolError:
        allowance = meter.allowance
        assert allowance.budget
        renews_at = allowance.budget.renews_at(today())
        message = f"{_holder(meter)} has spent its budget of {allowance.budget}. {renewal(renews_at)}"
        # A total comes back only when somebody raises it.
        wait_s = renews_at - time.time() if renews_at else 3600
        error = PoolError(Code.INSUFFICIENT_QUOTA, message, retry_after_s=wait_s)
        error.final = True
        return error


def _spare_of(meter: Meter) -> float:
    return max(meter.limit * _KEPT_FOR_CLIENTS, meter.least)


def _holder(meter: Meter) -> str:
    return f"The {meter.allowance.scope} {meter.allowance.name!r}"


def _exhausted(meter: Meter, lacking: float, per_minute: float) -> PoolError:
    wait_s = lacking * 60 / per_minute
    message = f"has used its {meter.limit} {_NOUNS[meter.unit]} per minute. Try again in {math.ceil(wait_s)} s."
    return PoolError(Code.RATE_LIMIT_EXCEEDED, f"{_holder(meter)} {message}", retry_after_s=wait_s)


def _busy(meter: Meter, retry_after_s: float) -> PoolError:
    limit = f"its {meter.limit} {_NOUNS[meter.unit]} per minute" if meter.is_rate else "that is left of its budget"
    if meter.reserved or meter.in_transit:
        message = f"has requests in flight that may use all {limit}. Lower their max_tokens."
    else:
        message = f"has to wait for other routers, which hold all {limit}. Try again."
    return PoolError(Code.RATE_LIMIT_EXCEEDED, f"{_holder(meter)} {message}", retry_after_s=retry_after_s)

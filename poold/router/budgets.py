"""A router's view of what keys and teams have spent: the manager's sums, plus its own requests since then."""

import time
from collections.abc import Callable, Iterable

from poold.domain.access import Charge, KeySpec
from poold.domain.errors import Code, PoolError
from poold.domain.quotas import QuotaState, Spent, Tally, owners_of, today
from poold.wire.routes import Policy
from poold.wire.spending import SpendingQuery, SpendingUpdate


class Budgets:
    def __init__(self, policy: Callable[[], Policy]) -> None:
        self.position = SpendingQuery()
        self.tally = Tally()
        self._policy = policy
        self._day = today()

    @property
    def exist(self) -> bool:
        return bool(self._policy().quotas)

    def check(self, key: KeySpec) -> bool:
        """Raise if a budget of the key is spent. Return whether it has any."""
        quotas, day, has_any = self._policy().quotas, today(), False
        for owner in owners_of(key.id, key.team):
            if quota := quotas.get(owner):
                has_any = True
                if quota.share(*self.tally.spent(owner, quota.period, day)) >= 1:
                    raise _refusal(
                        max((each for each in self.states(key) if each.share >= 1), key=lambda each: each.renews_at)
                    )
        return has_any

    def states(self, key: KeySpec) -> tuple[QuotaState, ...]:
        policy = self._policy()
        return tuple(
            self.tally.state(each, policy.allowances[each].name, policy.quotas[each], today())
            for each in owners_of(key.id, key.team)
            if each in policy.quotas
        )

    def apply(self, update: SpendingUpdate, unsent: Iterable[Charge]) -> None:
        """`unsent` is all of this router's usage that the manager's sums lack."""
        own = Tally()
        for row in unsent:
            row.count_in(own)
        self.tally = own if update.whole else self.tally
        self.tally.put(update.spent, plus=own)
        self.position = SpendingQuery(epoch=update.epoch, version=update.version)
        if self._day != today():
            self._day = today()
            self.tally.forget_before(self._day)

    def snapshot(self) -> tuple[Spent, ...]:
        return tuple(self.tally.entries(self._policy().quotas))


def _refusal(state: QuotaState) -> PoolError:
    message = f"The {state.scope} {state.name!r} has spent its budget of {state.budget}. {state.renewal}"
    error = PoolError(Code.INSUFFICIENT_QUOTA, message, retry_after_s=state.renews_at - time.time())
    error.final = True
    return error

"""What the manager tells routers, and what their tables make of it."""

import asyncio
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from poold.manager.cluster.routing import RouteFeed
from poold.router.table import RouteFollower, RouteTable
from poold.telemetry.events import EventFeed
from poold.wire import operations as ops
from poold.wire.routes import Readiness, Route, Target


def route(alias, *workers):
    targets = (Target(id=f"{alias}@{each}", worker_id=each, readiness=Readiness.AWAKE, capacity=1) for each in workers)
    return Route(alias=alias, targets=tuple(targets))


def following(feed):
    manager = ops.Service()
    manager.on(ops.WATCH_ROUTES, feed.since)
    return manager, RouteFollower(RouteTable(), manager, None, Path("unsaved"))


changes = st.tuples(st.sampled_from("abc"), st.none() | st.sets(st.sampled_from("xyz")), st.booleans())


@settings(deadline=None)
@given(st.lists(changes))
def test_a_router_that_catches_up_at_any_moments_has_the_managers_table(history):
    async def play():
        feed, truth = RouteFeed(EventFeed()), {}
        feed.settle()
        _, follower = following(feed)
        for alias, workers, looks in history:
            truth[alias] = None if workers is None else route(alias, *sorted(workers))
            feed.set_route(alias, truth[alias])
            if looks:
                await follower.sync()
                assert follower.table.routes == {name: each for name, each in truth.items() if each}

    asyncio.run(play())


async def test_a_new_managers_table_takes_away_nothing_that_it_has_yet_to_hear_of():
    old, new = RouteFeed(EventFeed()), RouteFeed(EventFeed())
    old.set_workers({"x": "url-x", "y": "url-y"})
    old.set_route("m", route("m", "x", "y"))
    manager, follower = following(old)
    await follower.sync()

    manager.on(ops.WATCH_ROUTES, new.since)
    new.set_route("m", route("m"))
    await follower.sync()
    assert follower.table.routes["m"] == route("m", "x", "y")

    new.set_workers({"x": "url-x"})
    new.set_route("m", route("m", "x"))
    await follower.sync()
    assert (follower.table.routes["m"], follower.table.workers["y"]) == (route("m", "x", "y"), "url-y")

    new.settle()
    await follower.sync()
    assert (follower.table.routes["m"], follower.table.workers) == (route("m", "x"), {"x": "url-x"})

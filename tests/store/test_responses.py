"""The file of stored responses."""

import json
import time

import pytest
from attrs import evolve

from poold.domain.errors import PoolError
from poold.store.responses.file import ResponseFile
from poold.wire import responses as r

ROOM = 1e9


@pytest.fixture(params=[False, True], ids=["own", "shared"])
def file(tmp_path, request):
    made = ResponseFile(tmp_path / "file.db", may_be_shared=request.param)
    yield made
    made.close()


def turn(name, parent=None, owner="key", text=None, **fields):
    given, output = ([{"role": role, "content": f"{role} {text or name}"}] for role in ("user", "assistant"))
    new = {"input": json.dumps(given).encode(), "output": json.dumps(output).encode(), "response": b"{}"} | fields
    return r.NewResponse(owner=owner, id=name, parent=parent, session="", **new)


def history(file, name, owner="key"):
    items = json.loads(b"[%b]" % file.conversation(r.OwnedResponse(owner=owner, id=name)).items)
    return [each["content"].split()[1] for each in items if each["role"] == "user"]


def has(file, name, owner="key"):
    try:
        return bool(file.response(r.OwnedResponse(owner=owner, id=name)))
    except PoolError:
        return False


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_a_chain_is_stored_once_and_may_fork(file, tmp_path):
    for number in range(100):
        file.add(turn(str(number), (number and str(number - 1)) or None, text=f"{number} {'x' * 5000}"), ROOM)
    file.add(turn("fork", "1"), ROOM)
    assert history(file, "99") == list(map(str, range(100)))
    assert history(file, "fork") == ["0", "1", "fork"]
    assert len(on_disk(tmp_path)) < 3 * 100 * 10_000
    assert not has(file, "1", "another key")
    with pytest.raises(PoolError, match="no response"):
        file.add(turn("theirs", "1", "another key"), ROOM)


def test_a_turn_that_has_expired_stays_only_in_the_history_of_later_ones(file, tmp_path):
    file.add(turn("early"), ROOM)
    file.add(turn("lonely"), ROOM)
    file.oldest = time.time()
    with pytest.raises(PoolError):
        file.add(turn("too-late", "early"), ROOM)
    between, file.oldest = file.oldest, 0
    file.add(turn("late", "early"), ROOM)

    file.oldest = between
    file.expire()
    assert not has(file, "early") and history(file, "late") == ["early", "late"]
    assert b"lonely" not in on_disk(tmp_path)
    file.oldest = time.time()
    file.expire()
    assert b"early" not in on_disk(tmp_path)


def test_the_key_that_holds_the_most_loses_its_oldest(file, tmp_path):
    room = 400_000
    file.add(turn("modest", owner="modest"), room)
    for number in range(200):
        file.add(turn(str(number), text="x" * 5000), room)
    kept = [number for number in range(200) if has(file, str(number))]
    assert kept == list(range(200 - len(kept), 200)) and 30 < len(kept) < 40
    with pytest.raises(PoolError, match="share"):
        file.add(turn("huge", text="x" * room), room)
    assert has(file, "modest", "modest") and has(file, str(kept[0]))


def test_events_that_are_reported_twice_are_kept_once(file):
    events = [b"data: %d\n\n" % number for number in range(200)]
    file.add(opening := turn("a", output=None, events=events[0], event_count=1), ROOM)
    file.add(opening, ROOM)
    for count in range(2, 201):
        file.extend(evolve(opening, events=b"".join(events[max(count - 3, 0) : count]), event_count=count), ROOM)
    file.extend(evolve(opening, events=b"", event_count=200, output=b"[]"), ROOM)
    for start in (0, 7, 199, 200, 300):
        read, page = b"", r.ResponseEvents(b"", start, None)
        while page.response is None:
            page = file.events(r.ResponseEventQuery(owner="key", id="a", start=page.end, wait_s=0))
            read += page.events
        assert read == b"".join(events[start:])


def test_a_response_whose_router_has_gone_fails(file, monkeypatch):
    file.add(opening := turn("a", output=None, response=b'{"status": "queued"}'), ROOM)
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    assert json.loads(file.response(opening).data)["status"] == "failed"
    with pytest.raises(PoolError):
        file.extend(opening, ROOM)

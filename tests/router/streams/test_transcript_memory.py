from poold.domain.budget import Budget
from poold.net import sse
from poold.router.streams.transcript import Transcript


def token(number):
    return sse.event_of({"id": "x" * 150, "choices": [{"delta": {"content": f" {number}"}}]})


def test_streams_that_keep_events_unread_leave_room_for_later_ones():
    budget = Budget(1)
    transcripts = []
    for length in range(300, 1500, 30):
        transcripts.append((length, transcript := Transcript(budget)))
        for number in range(length):
            transcript.add(token(number))
    for length, transcript in transcripts:
        assert transcript.text() == "".join(f" {number}" for number in range(length))
        transcript.close()
    assert budget.left == budget.limit

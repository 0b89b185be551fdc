import gzip
import json
import random
import statistics
from itertools import pairwise

import pytest

from poold.simulation.scenario import Arrival
from poold.simulation.tables import TraceError
from poold.simulation.traces import Sampling, gamma_arrivals, read_trace

PLAIN = "time,model,duration_s\n10,a,1.5\n12.5,org/b,\n"
ARRIVALS = [Arrival(0, "a", 1.5), Arrival(2.5, "org/b")]


@pytest.fixture
def read(tmp_path):
    def read(*contents, **sampling):
        paths = [tmp_path / f"trace-{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(paths, Sampling(**sampling))

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        gzip.compress(PLAIN.encode(), mtime=0),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\n\n,,\n"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace(",", "   "),
        PLAIN.replace(",", ";").replace(".", ","),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Requests of Monday\n\n" + PLAIN + "# the end\n",
        '"Model","Note","Duration (s)","Timestamp"\norg/b,"x, y",,12.5\na,,1.5,1e1',
        'time,model,duration,prompt\n10,a,1.5,"Hi\n11,there\n\n# yes"\n# 5" disks\n12.5,org/b,,5" disks\n',
        "time,model,duration_s\n10,a,1.5\ntime,model,duration_s\n12.5,org/b\n",
        "time,model,duration_s\n2030-01-31 23:59:59,a,1.5\n2030-02-01T01:00:01.5+01:00,org/b\n",
    ],
)
def test_arrivals_as_people_save_them(read, content):
    assert read(content).arrivals == ARRIVALS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: '' is no header"),
        ("\n10,a\n", "line 2: '10,a' is no header"),
        ("time,model\n", "no request to simulate"),
        ("model,cv\na,1\n", "line 1: .* is no header"),
        ("time,model,client\n1,a,b\n", "line 1: two columns give the model"),
        ("time,model\n1,a\n\nsoon,b\n", "line 4: time must be seconds, or a time .* not 'soon'"),
        ("time,model\n01/02/2030 10:00,a\n", "line 2: time must be seconds"),
        ("time,model\n-1,a\n", "line 2: time must be a plain number, 0 or more"),
        ('time,model,prompt\n1,a,"Hi\n2,b,x\n', "line 2: a quote opens here and never closes"),
        ("time,model\n1,\n", "line 2: model is empty"),
        ("time,model\n1,5,a\n", "line 2: it has 3 cells"),
        ("time;model\n1,200;a\n", "line 2: time must be a number whose separator"),
        ("time;model\n0,5;a\n1.200;a\n", "line 3: time must be a number whose separator"),
        ("time,model,duration_s\n1,a,nan\n", "line 2: duration_s must be a plain number"),
        ("time,model\n0,a\n1900000000,a\n", "Give them all in seconds"),
        ("time,model\n1900000000000,a\n", "line 2: time must be seconds, and not milliseconds"),
        ('{"role": "Router", "queue_s": 0}\n', "line 1: this is no entry"),
        ("time,model\n1,é\n".encode("latin-1"), "line 2: this is not UTF-8"),
        (PLAIN.encode("utf-16"), "line 1: this is not UTF-8"),
        (b"PK\x03\x04...", "Save the trace as CSV"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "cannot be read"),
        ("model,start_s,rate_per_s\na,0,1\n", "--window-s"),
        ("model,start_s,rate_per_s\na,0,1\na,60\n", "line 3: rate_per_s is empty"),
        ("model,start_s,rate_per_s\na,0,1\na,0,2\n", "line 3: 'a' already has a rate"),
        ("model,start_s,rate_per_s\na,0,1e9\na,60,1\n", "lower --rate-scale"),
        ('{"role": "router"}\n[1]\n', "line 2: this is no entry"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_what_a_spreadsheet_may_have_left_is_pointed_out(read):
    total, days = read("time,model\n47514.5,a\n47514.6,Total\n").notes
    assert "line 3 is taken for a model" in total
    assert "line 2: the times are taken as seconds" in days
    assert read(PLAIN).notes == []


def test_a_column_is_not_ignored_in_silence(read):
    [note] = read("model,start_s,rate_per_min\na,0,120\n").notes
    assert "'rate_per_min' is ignored" in note and "rate_per_s" in note


def test_options_for_rates_are_not_ignored_in_silence(read):
    with pytest.raises(TraceError, match="only to a trace of rates"):
        read(PLAIN, rate_scale=2)


def test_rates_hold_for_their_window_only(read):
    rates = "client,start_s,rate_per_s,cv\na,0,10,0\na,200,20,0\nb,100,0,1\n"
    trace = read(rates, rate_scale=0.1)
    counts = [sum(start <= each.at < start + 100 for each in trace.arrivals) for start in (0, 100, 200)]
    assert counts == pytest.approx([100, 0, 200], abs=1)
    assert trace.models == ["a", "b"]


def test_the_seed_alone_decides_what_is_drawn(read):
    rates = "model,start_s,rate_per_s\na,0,1\na,60,1\n"
    assert read(rates) == read(rates) != read(rates, seed=1)


def test_gaps_have_the_rate_and_the_cv_asked_for(read):
    trace = read("model,start_s,rate_per_s,cv\na,0,2,9\n", window_s=20_000, max_cv=2)
    gaps = [later.at - earlier.at for earlier, later in pairwise(trace.arrivals)]
    assert statistics.fmean(gaps) == pytest.approx(0.5, rel=0.05)
    assert statistics.stdev(gaps) / statistics.fmean(gaps) == pytest.approx(2, rel=0.05)


def test_bursts_do_not_raise_the_rate_of_short_windows():
    chance = random.Random(0)
    drawn = sum(len(list(gamma_arrivals(0.001, 4, 600, chance))) for _ in range(20_000))
    assert drawn == pytest.approx(12_000, rel=0.1)


def test_audit_logs_are_merged_by_when_requests_began(read):
    def entry(time, model="a", **fields):
        plain = {"role": "router", "queue_s": 0, "duration_s": 1, "ttft_s": 0.1, "key": "team"}
        return json.dumps(plain | {"time": time, "model": model} | fields) + "\n"

    first = entry(105) + entry(110, duration_s=10, queue_s=4) + entry(111, None) + '{"role": "manager"}\n'
    second = entry(112, "b", ttft_s=None, key=None) + entry(113)[:30]
    trace = read(first, second)
    assert trace.arrivals == [Arrival(0, "a", 6, "team"), Arrival(4, "a", 1, "team"), Arrival(11, "b")]
    assert trace.notes[0].endswith("trace-1, line 2 is cut off, and was left out.")

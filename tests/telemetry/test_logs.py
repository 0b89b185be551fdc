import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from poold.config.telemetry import LogConfig, LogFormat, LoggedRequests
from poold.domain.errors import as_pool_error
from poold.telemetry.logs import log_request, logging_to, set_style

log = logging.getLogger("poold.test")
FORGERY = "x\n2030-01-01 00:00:00 INFO forged\r\x1b[2J\u2028\x85\u202e\udc80 é"


@pytest.fixture(autouse=True)
def own_level():
    level = logging.getLogger().level
    yield
    logging.getLogger().setLevel(level)


def written(tmp_path, config, write):
    # Without pytest's handlers, since xdist cannot send a report that holds a lone surrogate.
    with patch.object(logging.getLogger(), "handlers", []), (tmp_path / "log").open("w") as file, logging_to(file):
        set_style(config)
        write()
    return (tmp_path / "log").read_text().splitlines()


def forge():
    log.info("%s", FORGERY)
    as_pool_error(ValueError(FORGERY), "request-1")


def test_text_from_users_begins_no_line(tmp_path):
    first, second, *trace = written(tmp_path, LogConfig(), forge)
    assert first.endswith(r" INFO x\n2030-01-01 00:00:00 INFO forged\r\x1b[2J\u2028\x85\u202e\udc80 é")
    assert " ERROR [request-1] A request failed" in second
    assert len(trace) == 2
    assert all(line.startswith("    | ") and line.isprintable() for line in trace)


def test_json_is_one_object_on_each_line(tmp_path):
    first, second = map(json.loads, written(tmp_path, LogConfig(format=LogFormat.JSON), forge))
    assert (first["level"], first["logger"], first["message"]) == ("info", "poold.test", FORGERY)
    assert (second["request_id"], second["exception"]) == ("request-1", f"ValueError: {FORGERY}")


@pytest.mark.parametrize(("which", "statuses"), [("none", []), ("failed", [502]), ("all", [200, 404, 502])])
def test_requests_are_logged_with_their_ids(tmp_path, which, statuses):
    config = LogConfig(requests=LoggedRequests(which))

    def serve():
        for status in (200, 404, 502):
            entry = {"path": "/v1/embeddings", "model": "m", "request_id": f"r{status}", "duration_s": 0.5}
            log_request(config, entry | {"status": status})

    stories = [line.split(" ", 3)[3] for line in written(tmp_path, config, serve)]
    assert stories == [f"[r{status}] POST /v1/embeddings m {status} in 0.500 s" for status in statuses]


def test_a_log_that_nobody_reads_blocks_nobody_and_owns_up():
    reading, writing = os.pipe()
    with os.fdopen(reading) as source, ThreadPoolExecutor() as threads:
        with os.fdopen(writing, "w") as pipe, logging_to(pipe):
            for number in range(12_000):
                log.info("line %100d", number)
            reader = threads.submit(source.read)
        text = reader.result()
    lost = int(re.search(r"WARNING (\d+) log lines were lost", text)[1])
    assert lost > 0
    assert text.count("INFO line") + lost == 12_000

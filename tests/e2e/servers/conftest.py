import sys

import pytest

from tests.support.podman import own_podman
from tests.support.stand_ins import any_server

ONE_GPU = {"worker": {"simulated_gpus": [24], "crash_limit": 2}, "sleep": {"min_awake_s": 0}}
IMAGE = "localhost/bare"


@pytest.fixture
def podman():
    with own_podman() as made:
        made.add_image(IMAGE)
        yield made


def command(*words, **fields):
    argv = [sys.executable, any_server.__file__, "{port}", *words]
    return {"engine": "command", "command": argv, "memory_gib": 0} | fields

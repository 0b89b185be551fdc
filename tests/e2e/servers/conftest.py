import sys

from tests.support.stand_ins import any_server

ONE_GPU = {"worker": {"simulated_gpus": [24], "crash_limit": 2}, "sleep": {"min_awake_s": 0}}


def command(*words, **fields):
    argv = [sys.executable, any_server.__file__, "{port}", *words]
    return {"engine": "command", "command": argv, "memory_gib": 0} | fields

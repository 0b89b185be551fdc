"""Starts the fake engine in vLLM's order: bind, fork the core, take the memory, load, and then listen."""

import os
import signal
import socket
import sys
import time
from collections.abc import Sequence

from .core import Core
from .errors import GpuError
from .gpus import Gpus
from .nodes import Followers, follow, join
from .options import Options, parse


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    # It speaks no TLS, and aiohttp would spend a third of the start on loading the system's CA bundle.
    os.environ["SSL_CERT_FILE"] = ""
    print(f"INFO Fake engine, loading model {options.model}", flush=True)
    try:
        return _run(options, argv)
    except GpuError as error:
        print(f"ValueError: {error}", file=sys.stderr)
    except OSError as error:
        print(f"OSError: {error}", file=sys.stderr)
    return 1


def _run(options: Options, argv: Sequence[str]) -> int:
    if options.uds:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(options.uds)
    else:
        listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((options.host, options.port))
    gpus = Gpus(options)
    with gpus.claim_for_child():
        core = Core(listener, options.fake_stop_s)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with gpus.transition("start"):
            gpus.take_share()
            time.sleep(options.fake_start_s)
            if options.fake_fail_start is not None:
                print(options.fake_fail_start, file=sys.stderr)
                return 1
            gpus.settle_cache()
            if options.headless:
                leader = join(options)
            else:
                followers = Followers(options)
                # Imported after the fork, so that the core stays small and a failed start stays quick.
                from .server import serve
        if options.headless:
            follow(leader, gpus)
        serve(options, argv, listener, core, gpus, followers)
        return 0
    finally:
        core.reap()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Runs every benchmark, and writes tables and plots to benchmarks/results/.

Each one also runs alone, with options of its own: python -m benchmarks.NAME --help
"""

import argparse
import subprocess
import sys
from pathlib import Path

WITHOUT_TRACE = (
    "relay",
    "features.full_host",
    "features.chains",
    "features.limits",
    "footprint",
    "control",
    "throughput",
    "starts",
    "swap",
    "pressure",
    "restarts",
    "history",
    "features.past",
    "batches",
    "dashboard",
    "features.people",
    "features.copies",
)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--affinity-trace", type=Path, metavar="PATH", help="requests, in Mooncake's format")
    parser.add_argument("--savings-trace", type=Path, metavar="PATH", help="a day of request rates, as CSV")
    options = parser.parse_args(argv)
    traces = {"affinity": options.affinity_trace, "savings": options.savings_trace}
    for trace in traces.values():
        if trace and not trace.is_file():
            parser.error(f"{trace} is not a file")

    outcomes = {}
    for name in (*WITHOUT_TRACE, *traces):
        if name in traces and traces[name] is None:
            outcomes[name] = f"not run: it needs --{name}-trace"
            continue
        # A process each, so that one's memory or failure does not reach the next.
        command = [sys.executable, "-m", f"benchmarks.{name}", *([traces[name]] if name in traces else [])]
        outcomes[name] = "FAILED or missed a target" if subprocess.run(command).returncode else "done"
    print("".join(f"\n{name:18}{outcome}" for name, outcome in outcomes.items()))
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())

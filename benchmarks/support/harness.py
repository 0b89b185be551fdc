"""What the benchmarks share: cores, a process's costs, and the report."""

import argparse
import ctypes
import os
import platform
import re
import resource
import signal
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import uvloop
from matplotlib.figure import Figure

from tests.support.pool import Node

RESULTS = Path(__file__).parent.with_name("results")
API_KEY = "key-for-benchmarks"
TOKEN = "token-for-benchmarks"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}


def pinned(command, *, measured):
    """What is measured gets the first core to itself. The load and the backends get the rest."""
    first, *rest = sorted(os.sched_getaffinity(0))
    cores = rest if rest and not measured else [first]
    return ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]


@asynccontextmanager
async def poold(folder, name, *, role="all", measured=None, **tables):
    """A daemon with keys. Metrics, audit, prefix affinity and stream resumption are on by default."""
    command = [sys.executable, "-m", "poold"]
    if measured is not None:
        command = pinned(command, measured=measured)
    tables["router"] = {"api_keys": [API_KEY], "admin_key": TOKEN, **tables.get("router", {})}
    node = Node(folder / name, name, role=role, command=command, **tables)
    try:
        yield await node.start()
    finally:
        await node.close()


def progress(doing):
    print(time.strftime("%T"), doing, file=sys.stderr, flush=True)


def cpu_s(*pids):
    """User and system time, also of the threads that have ended, which /proc/PID/task leaves out."""
    return sum(time.clock_gettime(_cpu_clock(pid)) for pid in pids)


def _cpu_clock(pid):
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value


def resident_mb(pid, *, peak=False):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1]) * 1024 / 1e6


def median_ratio(ours, theirs):
    """Each repeat is compared with the one that ran beside it."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    cpu = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{cpu}, {memory:.0f} GiB, Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f} before"


def _cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *([_cell(value) for value in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


class Report:
    """Becomes NAME.md and NAME.png."""

    def __init__(self, name):
        self._name = name
        self._parts = [f"# {name}\n\n`python -m benchmarks.{name}` on {hardware()}.\n"]
        self._panels = {}
        self._targets = []

    def table(self, heading, columns, *, plot=True):
        """`columns` maps each column's title to its figures by row."""
        rows = next(iter(columns.values()))
        cells = [[row, *(column.get(row, "") for column in columns.values())] for row in rows]
        self._parts.append(_table([heading, *columns], cells))
        if plot:
            self._panels |= columns

    def target(self, what, figure, *, most=None, least=None):
        met = figure <= most if least is None else figure >= least
        bound = f"at most {most:g}" if least is None else f"at least {least:g}"
        self._targets.append([what, figure, bound, "met" if met else "MISSED"])

    def write(self, folder):
        """Return whether every target was met."""
        folder.mkdir(parents=True, exist_ok=True)
        text = "\n".join([*self._parts, _table(["Target", "Figure", "Bound", "Result"], self._targets)])
        print(text)
        if self._panels:
            self._plot(folder / f"{self._name}.png")
            text += f"\n![The tables as bars]({self._name}.png)\n"
        (folder / f"{self._name}.md").write_text(text)
        return all(target[-1] == "met" for target in self._targets)

    def _plot(self, path):
        heights = [len(bars) + 2 for bars in self._panels.values()]
        figure = Figure(figsize=(7, 0.27 * sum(heights) + 0.3), layout="constrained")
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, bars) in zip(panels, self._panels.items(), strict=True):
            colours = ["#2563eb" if "poold" in name else "#9ca3af" for name in bars]
            drawn = axes.barh(list(bars), list(bars.values()), color=colours)
            axes.bar_label(drawn, [_cell(value) for value in bars.values()], padding=3)
            axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
            axes.set_xticks([])
            axes.margins(x=0.12)
            axes.invert_yaxis()
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, dpi=100)


def parser_for(doc, *, repeats):
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="FOLDER")
    return parser


def run(name, measure, options):
    """Await `measure(options, folder, report)`. The exit code is 1 if a target was missed."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    report = Report(name)
    # So that being terminated, like being interrupted, leaves no daemon behind.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(options, Path(folder), report))
    return int(not report.write(options.output))

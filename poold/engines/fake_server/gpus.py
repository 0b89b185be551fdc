"""Simulated GPU memory, accounted by the engines themselves so that it can contradict poold's ledger.

Each engine writes what it holds into a claim file, which counts for as long as its core holds a lock on it.

These mistakes are appended to the file `violations`, so a test can assert that it does not exist:

- A request reached an engine that slept without mode=keep, or was in flight during such a sleep or a SIGTERM.
- A start or a wake ran out of memory, or an engine needed more than its share.
- A sleep overlapped a wake or a start on its GPU.
- A start without --kv-cache-memory-bytes overlapped another start, a sleep, a wake or a stop on its GPU.
"""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .errors import GpuError
from .memory import settle_cache
from .options import Options

ROUNDING_GIB = 1e-6
# poold learns the sizes from the log, which gives three figures to a hundredth each.
LOGGED_TO_GIB = 0.02
KEPT_APART = {"sleep": ("start", "wake"), "start": ("sleep",), "wake": ("sleep",)}


class Gpus:
    def __init__(self, options: Options) -> None:
        self.violations: list[str] = []
        self._options = options
        self._in_transition = False
        self._folder: Path | None = None
        self._total_gib: dict[str, float] = {}
        if simulated := os.environ.get("POOLD_SIMULATED_GPUS"):
            host = json.loads(simulated)
            self._folder = Path(host["dir"])
            self._folder.mkdir(parents=True, exist_ok=True)
            self._total_gib = self._visible(host["gib"])
        self._awake_gib = {gpu: options.gpu_memory_utilization * total for gpu, total in self._total_gib.items()}
        self._held_gib: dict[str, float] = {}
        self._claim_name = f"claim-{os.getpid()}-{os.urandom(4).hex()}"

    def _visible(self, sizes: list[float]) -> dict[str, float]:
        present = {str(index): gib for index, gib in enumerate(sizes)}
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present))
        visible = {gpu: present[gpu] for gpu in listed.split(",") if gpu in present}
        options = self._options
        needed = options.tensor_parallel_size * options.pipeline_parallel_size // options.nnodes
        if listed and present and needed > len(visible):
            raise GpuError(
                f"World size ({needed}) is larger than the number of available GPUs ({len(visible)}) in this node."
            )
        return visible

    @contextmanager
    def claim_for_child(self) -> Iterator[None]:
        """Lock an empty claim. A child forked in this block inherits the lock, and alone keeps it."""
        with ExitStack() as files:
            if self._folder:
                with self._ledger(self._folder):
                    claim = files.enter_context((self._folder / self._claim_name).open("w"))
                    fcntl.flock(claim, fcntl.LOCK_EX)
            yield

    def take_share(self) -> None:
        if not self._folder:
            return
        fraction = self._options.gpu_memory_utilization
        with self._ledger(self._folder):
            for device, (gpu, free) in enumerate(self._free_of_others(self._folder).items()):
                total, needed = self._total_gib[gpu], self._awake_gib[gpu]
                if free + ROUNDING_GIB < max(fraction * total, needed):
                    self.violation(f"out of memory on GPU {gpu}: {free:.2f} GiB free, {needed:.2f} needed")
                    raise GpuError(
                        f"Free memory on device cuda:{device} ({free:.2f}/{total:.2f} GiB) on startup "
                        f"is less than desired GPU memory utilization ({fraction}, "
                        f"{fraction * total:.2f} GiB). Decrease GPU memory utilization or reduce "
                        "GPU memory used by other processes."
                    )
            self._hold(self._folder, self._awake_gib)

    def settle_cache(self) -> None:
        """The last step of a start. With a fixed cache, vLLM takes what it needs, whatever its share is."""
        if not self._awake_gib:
            return
        share = min(self._awake_gib.values())
        if (needed := settle_cache(self._options, share)) > share + LOGGED_TO_GIB:
            self.violation(f"it needs {needed:.2f} GiB of a share of {share:.2f}")
            self._awake_gib = dict.fromkeys(self._awake_gib, needed)
            self.take_share()

    def keep_residue(self) -> None:
        if self._folder and self._options.enable_sleep_mode:
            with self._ledger(self._folder):
                residue = self._options.fake_residue_gib
                self._hold(self._folder, {gpu: min(gib, residue) for gpu, gib in self._awake_gib.items()})

    @contextmanager
    def freeing(self) -> Iterator[None]:
        """vLLM compares the whole GPU's free memory before and after a sleep."""
        before = self._free()
        yield
        if any(free + ROUNDING_GIB < before[gpu] for gpu, free in self._free().items()):
            raise GpuError("Memory usage increased after sleeping.")

    @contextmanager
    def transition(self, name: str) -> Iterator[None]:
        """Mark a start, sleep, wake or stop, and note an overlap that can break one of them."""
        profiles = name == "start" and not self._options.kv_cache_memory_bytes
        if not self._folder or self._in_transition:
            yield
            return
        with ExitStack() as files:
            with self._ledger(self._folder):
                for gpu in self._total_gib:
                    if not _lock(files, self._folder / f"transition-{gpu}", alone=profiles):
                        self.violation(f"{name} overlaps another transition on GPU {gpu}")
                    for other in KEPT_APART.get(name, ()):
                        with ExitStack() as probe:
                            if not _lock(probe, self._folder / f"{other}-{gpu}", alone=True):
                                self.violation(f"{name} overlaps a {other} on GPU {gpu}")
                    _lock(files, self._folder / f"{name}-{gpu}", alone=False)
            self._in_transition = True
            try:
                yield
            finally:
                self._in_transition = False

    def violation(self, what: str) -> None:
        self.violations.append(what)
        print(f"WARNING violation: {what}", file=sys.stderr, flush=True)
        if self._folder:
            with (self._folder / "violations").open("a") as log:
                log.write(f"{self._options.served_model_name[0]} (pid {os.getpid()}): {what}\n")

    def _hold(self, folder: Path, gib: dict[str, float]) -> None:
        self._held_gib = gib
        (folder / self._claim_name).write_text(json.dumps(gib))

    def _free(self) -> dict[str, float]:
        if not self._folder:
            return {}
        with self._ledger(self._folder):
            return {gpu: free - self._held_gib[gpu] for gpu, free in self._free_of_others(self._folder).items()}

    def _free_of_others(self, folder: Path) -> dict[str, float]:
        others = list(self._other_claims(folder))
        return {gpu: total - sum(claim.get(gpu, 0) for claim in others) for gpu, total in self._total_gib.items()}

    @staticmethod
    @contextmanager
    def _ledger(folder: Path) -> Iterator[None]:
        with (folder / "ledger").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _other_claims(self, folder: Path) -> Iterator[dict[str, float]]:
        for path in folder.glob("claim-*"):
            if path.name == self._claim_name:
                continue
            with path.open() as claim:
                try:
                    fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield json.loads(claim.read() or "{}")
                else:
                    path.unlink()


def _lock(files: ExitStack, path: Path, *, alone: bool) -> bool:
    try:
        fcntl.flock(files.enter_context(path.open("a")), (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

"""The flags of `docker run` or `podman run` for an engine."""

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from poold.engines.base import Container

# The client would act on these itself, so they cannot pass through its environment. None of them is a secret.
_READ_BY_THE_CLIENT = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "LD_PRELOAD", "DOCKER_HOST", "DOCKER_CONFIG")


def own_flags(user_flags: Sequence[str]) -> Iterator[str]:
    """Those that the user's own flags do not set."""
    given = {flag.partition("=")[0] for flag in user_flags}
    # The server listens on the host's loopback, as any other engine does.
    yield from [] if given & {"--network", "--net"} else ["--network=host"]
    # The client copies the output to the engine's log, whose size poold limits.
    yield from [] if "--log-driver" in given else ["--log-driver=none"]
    # PyTorch's processes talk through /dev/shm, for which the default of 64 MB is too small.
    yield from [] if given & {"--ipc", "--shm-size"} else ["--shm-size=16g"]


def gpu_flags(gpus: Sequence[int], *, is_podman: bool) -> list[str]:
    if is_podman:
        return [f"--device=nvidia.com/gpu={index}" for index in gpus]
    return ["--gpus", _csv([f"device={','.join(map(str, gpus))}"])] if gpus else []


def env_flags(env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The flags, and the variables that the client must have, since the flags give only their names."""
    by_name = {name: value for name, value in env.items() if name not in _READ_BY_THE_CLIENT and name[:4] != "XDG_"}
    flags = [word for name, value in env.items() for word in ("--env", name if name in by_name else f"{name}={value}")]
    return flags, by_name


def mount_flags(container: Container) -> list[str]:
    """This makes the folders of the caches, and blocks."""
    mounts: dict[Path, list[str]] = {}
    for folder in map(Path, container.caches.values()):
        folder.mkdir(parents=True, exist_ok=True)
        mounts[folder] = [f"src={folder.resolve()}"]
    for path in (Path(os.path.normpath(each)) for each in container.reads):
        for target, source in _with_link_targets(path):
            mounts.setdefault(target, [f"src={source.resolve()}", "ro=true"])
    return [word for at, fields in mounts.items() for word in ("--mount", _csv(["type=bind", f"dst={at}", *fields]))]


def _with_link_targets(path: Path) -> Iterator[tuple[Path, Path]]:
    """Each path in the container, with the host's. A model's folder may hold links that lead out of it."""
    if not path.exists() or path == path.parent:
        return
    yield path, path
    for link in path.iterdir() if path.is_dir() else ():
        if link.is_symlink() and link.exists():
            target = Path(os.path.normpath(path / link.readlink()))
            if not target.is_relative_to(path):
                yield target, link


def _csv(fields: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return text.getvalue()

"""The flags of `docker run` or `podman run` for an engine."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from poold.engines.base import Container
from poold.launchers.mounts import Mounts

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
    # Podman allows 2,048 threads, which an engine on several GPUs exceeds.
    yield from [] if given & {"--pids-limit", "--cgroups"} else ["--pids-limit=-1"]
    # SELinux would deny the GPUs and the mounted files, and relabelling those would change them for the host too.
    has_label = any(flag.removeprefix("--security-opt=").startswith(("label=", "label:")) for flag in user_flags)
    yield from [] if has_label else ["--security-opt=label=disable"]


def env_flags(env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The flags, and the variables that the client must have, since the flags give only their names."""
    by_name = {name: value for name, value in env.items() if name not in _READ_BY_THE_CLIENT and name[:4] != "XDG_"}
    flags = [word for name, value in env.items() for word in ("--env", name if name in by_name else f"{name}={value}")]
    return flags, by_name


def mount_flags(container: Container) -> list[str]:
    """This makes the folders of the caches, and blocks."""
    caches = [Path(each) for each in (*container.caches.values(), *container.writes)]
    for folder in caches:
        folder.mkdir(parents=True, exist_ok=True)
    mounts = Mounts(caches, map(Path, filter(None, (*container.reads, container.python_path))))
    fields = [["type=bind", f"dst={at}", f"src={source}"] for at, source in mounts.writable.items()]
    fields += [["type=bind", f"dst={at}", f"src={source}", "ro=true"] for at, source in mounts.readable.items()]
    # Mounted at the folder itself, this would hide what the image has there.
    fields += [["type=tmpfs", f"dst={at}/.poold"] for at in mounts.empty_folders]
    return [word for each in fields for word in ("--mount", _csv(each))]


def _csv(fields: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return text.getvalue()

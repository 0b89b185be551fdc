"""Whether the files that a model waits for have arrived. Every function here blocks."""

import time
from functools import lru_cache
from pathlib import Path

from poold.domain.models.spec import is_absolute
from poold.util.home import expand_home
from poold.weights import gguf
from poold.weights.folder import ADAPTER_CONFIG, FilesError, Rigour, read_adapter, read_folder
from poold.weights.source import ModelSource

_QUIET_S = 1

_State = frozenset[tuple[str, int, float]]


def has_local_files(source: ModelSource) -> bool:
    """Whether a start would get past the checks of the model's files. This is cheap while they stay as they are."""
    if source.draft and is_absolute(source.draft) and not has_local_files(source.of_draft()):
        return False
    spec = source.spec
    adapters = [Path(expand_home(each)) for each in spec.loras.values() if is_absolute(each)]
    model = [Path(expand_home(spec.model_path))] if spec.model_path else []
    try:
        return all(
            (state := _settled_state(path)) and _is_whole(path, path in adapters, source.rigour, state)
            for path in (*model, *adapters)
        )
    except OSError:
        return False


def _settled_state(path: Path) -> _State | None:
    """None while a file is being written."""
    if part := gguf.PART.fullmatch(path.name):
        files = [each for each in path.parent.iterdir() if each.name.startswith(part[1])]
    else:
        files = [path] if path.is_file() else [*path.iterdir(), *path.glob("*/*.safetensors")]
    found = {each: each.stat() for each in files if each.exists()}
    if any(abs(time.time() - status.st_mtime) < _QUIET_S for each, status in found.items() if _is_weights(each)):
        return None
    links = ((str(each), -1, 0.0) for each in files if each not in found)
    return frozenset((*links, *((str(each), status.st_size, status.st_ctime) for each, status in found.items())))


def _is_weights(path: Path) -> bool:
    return path.suffix in (".safetensors", ".gguf", ".bin", ".pt")


@lru_cache(maxsize=256)
def _is_whole(path: Path, is_adapter: bool, rigour: Rigour, _state: _State) -> bool:
    try:
        if is_adapter:
            if not (config := path / ADAPTER_CONFIG).exists():
                return False
            adapter = read_adapter(config, is_local=True, placeholders=rigour is Rigour.PLACEHOLDERS)
            return not adapter.get("damage") and (adapter["has_weights"] or rigour is Rigour.PLACEHOLDERS)
        if path.is_dir():
            read_folder(path, rigour, must_have_weights=True)
        elif rigour is not Rigour.NONE:
            gguf.read_model(path)
    except FilesError as problem:
        # A start names any other fault, and does not wait for files again.
        return problem.report["problem"] not in ("no_path", "incomplete")
    except gguf.Incomplete:
        return False
    except (gguf.BadGguf, PermissionError):
        return True
    return path.exists()

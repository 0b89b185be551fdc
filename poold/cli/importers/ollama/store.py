"""Reads Ollama's store: a manifest for each name, and blobs that are named by their digest."""

import grp
import shlex
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from poold.domain.errors import invalid

OWN_REGISTRY = "registry.ollama.ai"
_OF_THE_SERVICE = Path("/usr/share/ollama/.ollama/models")
_LARGEST_TEXT = 1 << 20


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}\Z")]


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


class StoredModel:
    def __init__(self, store: Path, manifest: Path) -> None:
        self._store, self._manifest = store, manifest
        self.registry, namespace, model, tag = manifest.parts[-4:]
        source = [self.registry, namespace] if self.registry != OWN_REGISTRY else [namespace] * (namespace != "library")
        self.name = "/".join([*source, model if tag == "latest" else f"{model}:{tag}"])
        """As Ollama lists it, but without `:latest`."""

    def blobs(self) -> dict[str, list[Path]]:
        """By the kind of layer, such as "model" or "system". Raises `OSError` or `ValueError`."""
        found: dict[str, list[Path]] = {}
        for layer in msgspec.json.decode(text_of(self._manifest), type=_Manifest).layers or ():
            kind = layer.media_type.partition(";")[0].removeprefix("application/vnd.ollama.image.")
            found.setdefault(kind, []).append(self._store / "blobs" / layer.digest.replace(":", "-"))
        return found


def find_store(given: Path | None, environ: Mapping[str, str]) -> Path:
    given = given or (Path(named).expanduser() if (named := environ.get("OLLAMA_MODELS")) else None)
    places = [given, given / "models"] if given else [Path("~/.ollama/models").expanduser(), _OF_THE_SERVICE]
    for place in places:
        try:
            if (place / "manifests").is_dir() and any((place / "manifests").iterdir()):
                return place.resolve()
        except PermissionError:
            # With sudo the import would work, but poold could not read the weights afterwards.
            fix = "Join its group, as with `sudo usermod --append --groups ollama $USER`, and log in again."
            raise invalid(f"{place} is closed to this user. {fix}") from None
    raise invalid(
        f"There are no models of Ollama's in {' or '.join(map(str, places))}. Give the folder that holds its manifests."
    )


def models_in(store: Path) -> list[StoredModel]:
    """Of a model's tags, `latest` comes first."""
    manifests = [store / "manifests"]
    try:
        for _ in ("registry", "namespace", "model", "tag"):
            manifests = [each for folder in manifests if folder.is_dir() for each in folder.iterdir()]
            manifests = [each for each in manifests if not each.name.startswith(".")]
    except OSError as error:
        raise invalid(f"{error.filename} cannot be read: {error.strerror}. Run the import with sudo.") from None
    manifests.sort(key=lambda path: (path.parent, path.name != "latest", path.name))
    return [StoredModel(store, each) for each in manifests]


def text_of(path: Path) -> str:
    if path.stat().st_size > _LARGEST_TEXT or not path.is_file():
        raise ValueError(f"{path} is too large, or is no file")
    return path.read_bytes().decode("utf-8-sig")


def ways_in(blobs: Iterable[Path]) -> list[str]:
    """The commands after which the user of poold's service can read these files."""
    commands: dict[str, None] = {}
    for path in sorted({each for blob in blobs if blob.exists() for each in (blob, *blob.parents)}):
        about, is_folder = path.stat(), path.is_dir()
        others, group = (stat.S_IXOTH, stat.S_IXGRP) if is_folder else (stat.S_IROTH, stat.S_IRGRP)
        if about.st_mode & others:
            continue
        if about.st_mode & group and _group_name(about.st_gid) == "ollama":
            commands["sudo usermod --append --groups ollama poold"] = None
        else:
            commands[f"sudo setfacl -m u:poold:{'x' if is_folder else 'r'} {shlex.quote(str(path))}"] = None
    return list(commands)


def _group_name(number: int) -> str:
    return next((group.gr_name for group in grp.getgrall() if group.gr_gid == number), "")

"""Real podman, with a store of its own, and images that borrow the host's programs."""

import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

from tests.support.pool import ROOT
from tests.support.programs import TOOLS, missing, program

_FROM_THE_HOST = ("/usr", "/etc/ld.so.cache", sys.prefix, sys.base_prefix, ROOT, TOOLS)


class Podman:
    def __init__(self, folder):
        program("runc", "apt install runc")
        self.command = [program("podman", "apt install podman"), "--runtime", "runc", "--storage-driver", "vfs"]
        self.command += ["--root", f"{folder}/root", "--runroot", f"{folder}/run", "--events-backend", "none"]
        # Some virtual machines forbid podman's default limits.
        self.args = ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]
        self.args += [
            f"--volume={path}:{path}:ro" for path in dict.fromkeys(map(str, _FROM_THE_HOST)) if Path(path).exists()
        ]

    @property
    def config(self):
        return {"command": self.command, "args": self.args}

    def run(self, *words, **options):
        return subprocess.run([*self.command, *words], check=True, capture_output=True, **options).stdout.decode()

    def add_image(self, name, *entrypoint, env=None):
        change = ["--change", f"ENTRYPOINT {json.dumps(entrypoint)}"] if entrypoint else []
        change += ["--change", f"ENV {env}"] if env else []
        self.run("import", *change, "-", name, input=_root_folder())

    def containers(self):
        return self.run("ps", "--all", "--format", "{{.Names}}").split()

    def pid_of(self, container):
        return int(self.run("inspect", "--format", "{{.State.Pid}}", container))


@contextmanager
def own_podman():
    if os.geteuid():
        missing("root", "the tests run podman as root")
    # Podman refuses a long path for its sockets.
    folder = tempfile.mkdtemp(prefix="podman-", dir="/tmp")
    podman = Podman(folder)
    try:
        yield podman
    finally:
        podman.run("rm", "--all", "--force", "--time", "0")
        shutil.rmtree(folder, ignore_errors=True)


def _root_folder():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name in ("bin", "lib", "lib64", "tmp"):
            entry = tarfile.TarInfo(name)
            entry.mode = 0o1777
            entry.type, entry.linkname = (tarfile.DIRTYPE, "") if name == "tmp" else (tarfile.SYMTYPE, f"usr/{name}")
            archive.addfile(entry)
    return data.getvalue()


def registry(architecture, may_finish):
    """A registry with the one image `server`, whose layer waits for `may_finish`."""
    blobs = {}

    def blob(kind, data):
        blobs[digest := f"sha256:{hashlib.sha256(data).hexdigest()}"] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}

    layers = {"type": "layers", "diff_ids": [blob("", _root_folder())["digest"]]}
    config = blob(
        "config.v1+json", json.dumps({"architecture": architecture, "os": "linux", "rootfs": layers}).encode()
    )
    layer = blob("layer.v1.tar+gzip", gzip.compress(_root_folder()))

    async def answer(request):
        name = request.path.rpartition("/")[2]
        if request.path == "/v2/server/manifests/latest":
            manifest = {"schemaVersion": 2, "config": config, "layers": [layer]}
            return web.json_response(manifest, content_type="application/vnd.oci.image.manifest.v1+json")
        if name == layer["digest"]:
            await may_finish.wait()
        if name in blobs or request.path == "/v2/":
            return web.Response(body=blobs.get(name))
        return web.json_response({"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}, status=404)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    return app

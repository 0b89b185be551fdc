"""A copy of weights between two hosts over TLS, beside curl and sha256sum on the same file from nginx."""

import asyncio
import hashlib
import random
import ssl
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import trustme

from benchmarks.support import harness
from benchmarks.support.harness import median_ratio, resident_mb
from benchmarks.support.proxies import find
from tests.support.pool import Nodes, free_ports
from tests.support.waiting import until

SNAPSHOT = f"models--org--big/snapshots/{'c' * 40}"
NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{ access_log off; server {{ listen 127.0.0.1:{port} ssl; root {root};
ssl_certificate {pem}; ssl_certificate_key {pem}; }} }}"""


def write_model(cache, megabytes):
    (snapshot := cache / SNAPSHOT).mkdir(parents=True)
    (blobs := snapshot.parent.parent / "blobs").mkdir()
    piece, digest = random.Random(0).randbytes(10**6), hashlib.sha256()
    with (blobs / "new").open("wb") as file:
        for _ in range(megabytes):
            file.write(piece)
            digest.update(piece)
    (snapshot / "model.safetensors").symlink_to((blobs / "new").rename(blobs / digest.hexdigest()))
    subprocess.run(["sync", blobs / digest.hexdigest()], check=True)


def curl_and_hash_s(url, ca, target):
    began = time.monotonic()
    subprocess.run(
        ["curl", "-fsS", "--retry", "3", "--retry-connrefused", "--cacert", ca, "-o", target, url], check=True
    )
    subprocess.run(["sha256sum", target], check=True, stdout=subprocess.DEVNULL)
    took_s = time.monotonic() - began
    target.unlink()
    return took_s


async def copy_s(head, cache):
    """Until the file has been checked and is on the disk."""
    began, request = time.monotonic(), {"source": "org/big", "revision": SNAPSHOT[-40:], "worker_id": "taker"}
    await head.post("/admin/weights/pull", request)
    await until((cache / SNAPSHOT / "model.safetensors").exists, 600)
    return time.monotonic() - began


async def measure(options, folder, report):
    authority, pem, ca, (port,) = trustme.CA(), folder / "host.pem", folder / "ca.pem", free_ports(1)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    write_model(folder / "holder", options.megabytes)
    (config := folder / "nginx.conf").write_text(
        NGINX.format(folder=folder, port=port, root=folder / "holder", pem=pem)
    )

    async def start(name, role="all", **cluster):
        env = {"HF_HUB_CACHE": str(folder / name), "HF_HUB_OFFLINE": "1"}
        tls = {"cert": str(pem), "key": str(pem), "ca": str(ca)}
        node = nodes.make(name, role=role, env=env, tls=tls, cluster={"token": nodes.TOKEN, **cluster})
        node.ssl = ssl.create_default_context(cafile=ca)
        return await node.start()

    async def is_removed():
        return (await holder.post("/admin/weights/remove", {"source": "org/big", "worker_id": "taker"})).status == 200

    async def has_joined():
        return len((await holder.get("/admin/workers"))["workers"]) == 2

    ours, theirs = [], []
    async with AsyncExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen([find("nginx"), "-e", "stderr", "-c", config])).terminate)
        stack.push_async_callback((nodes := Nodes(folder)).close)
        holder = await start("holder")
        taker = await start("taker", "worker", managers=[holder.url("manager")])
        await until(has_joined)
        before = {node: resident_mb(node.process.pid) for node in (holder, taker)}
        for node in before:
            Path(f"/proc/{node.process.pid}/clear_refs").write_text("5")
        url = f"https://127.0.0.1:{port}/{SNAPSHOT}/model.safetensors"
        for _ in range(options.repeats):
            theirs.append(await asyncio.to_thread(curl_and_hash_s, url, ca, folder / "curled"))
            ours.append(await copy_s(holder, folder / "taker"))
            grown = {node.name: resident_mb(node.process.pid, peak=True) - size for node, size in before.items()}
            await until(is_removed)

    times = {"poold": statistics.median(ours), "curl and sha256sum": statistics.median(theirs)}
    report.table(f"{options.megabytes} MB", {"seconds": times}, plot=False)
    report.target("Time of a copy, times curl and sha256sum", median_ratio(ours, theirs), most=1.5)
    for name, size in grown.items():
        report.target(f"MB more memory in the {name}", size, most=50)


def main(argv=None):
    parser = harness.parser_for(__doc__, repeats=3)
    parser.add_argument("--megabytes", type=int, default=4000)
    return harness.run("features.copies", measure, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())

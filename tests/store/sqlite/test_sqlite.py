import asyncio
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing

import pytest

from poold.domain.errors import PoolError, StartupError
from poold.store.sqlite import store as sqlite
from poold.store.sqlite.store import SqliteStore

ENTRIES = {f"models/{index}": f"value {index} ".encode() * 100 for index in range(40)}


@asynccontextmanager
async def leading(path):
    store = SqliteStore(path)
    try:
        await store.open()
        yield store, await store.lead("http://a")
    finally:
        await store.close()


@pytest.fixture
async def path(tmp_path):
    """A closed store that holds ENTRIES."""
    path = tmp_path / "state dir?" / "state.db"
    async with leading(path) as (store, _):
        await store.commit(ENTRIES)
    return path


def script(body):
    """A command that runs `body` as the leader of the store whose path follows."""
    prelude = """
import asyncio, itertools, pathlib, resource, sys
from poold.domain.errors import PoolError
from poold.store.sqlite.store import SqliteStore
path = pathlib.Path(sys.argv[1])
store, run = SqliteStore(path), asyncio.Runner().run
def lead():
    run(store.open())
    run(store.lead("http://a"))
"""
    return [sys.executable, "-c", prelude + body]


async def test_only_the_owner_may_read_the_file(path):
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    async with leading(path):
        assert path.stat().st_mode & 0o777 == 0o600


async def test_each_store_has_its_own_id(path, tmp_path):
    async with leading(path) as (_, one), leading(tmp_path / "other.db") as (_, other):
        assert one.store_id != other.store_id


async def test_a_restored_backup_leads_with_no_older_term(path, tmp_path):
    shutil.copy(path, tmp_path / "backup")
    for _ in range(3):
        async with leading(path) as (store, newest):
            await store.commit({"later": b"1"})
    shutil.copy(tmp_path / "backup", path)
    async with leading(path) as (store, term):
        assert term == newest
        assert await store.read_range() == ENTRIES


async def test_a_second_user_is_refused(path):
    async with leading(path):
        with pytest.raises(StartupError, match="Another poold is using"):
            await SqliteStore(path).open()


async def refusal(path):
    before = path.read_bytes()
    with pytest.raises(StartupError) as refused:
        await SqliteStore(path).open()
    assert path.read_bytes() == before
    assert str(path) in str(refused.value)
    return str(refused.value)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:80], id="cut in the header"),
        pytest.param(lambda data: data[:8192], id="cut between pages"),
        pytest.param(lambda data: data[:-1], id="one byte short"),
        pytest.param(lambda data: b"[manager]\nport = 8000\n" * 50, id="no database"),
        pytest.param(lambda data: data[:8192] + bytes(4096) + data[12288:], id="zeroed page"),
        pytest.param(lambda data: data.replace(b"value 7", b"value 8", 1), id="changed value"),
        pytest.param(lambda data: data.replace(b"models/7", b"models/\xff"), id="changed key"),
        pytest.param(lambda data: data.replace(b"CREATE", b"CR\xffATE"), id="changed schema"),
    ],
)
async def test_a_damaged_file_is_refused_untouched(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    message = await refusal(path)
    assert "is damaged" in message
    assert "Restore it from a backup" in message


async def test_another_programs_database_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE notes (text)")
    assert "not a poold database" in await refusal(tmp_path / "other.db")


async def test_a_newer_format_is_refused_untouched(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    message = await refusal(path)
    assert "format 2" in message
    assert "Upgrade poold" in message


async def test_a_path_that_cannot_be_made_is_named(path):
    with pytest.raises(StartupError, match=r"Cannot open the store .*below"):
        await SqliteStore(path / "below" / "state.db").open()


async def test_a_write_past_its_deadline_ends_the_term(path, monkeypatch):
    async with leading(path) as (store, _):
        with closing(sqlite3.connect(path)) as blocker, monkeypatch.context() as patch:
            blocker.execute("BEGIN EXCLUSIVE")
            patch.setattr(sqlite, "DEADLINE_S", 0.2)
            with pytest.raises(PoolError, match="has not answered"):
                await store.commit({"late": b"1"})
        await store.deposed()
        await store.lead("http://a")
        assert await store.read_range() == ENTRIES | {"late": b"1"}


ON_A_FULL_DISK = """
fill()
lead()
before = run(store.read_range())
try:
    run(store.commit({"models/1": None, "refused": bytes(100_000)}))
except PoolError as error:
    print(error.code, error)
assert store.leading and run(store.read_range()) == before and len(before) == 40
make_room()
run(store.commit({"later": b"1"}))
run(store.close())
lead()
assert run(store.read_range()) == before | {"later": b"1"}
"""


def check_full_disk(command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("manager_unavailable Cannot write the store")
    assert "Make room" in result.stdout


@pytest.mark.parametrize("room", ["0", "path.stat().st_size"], ids=["for nothing", "for the journal"])
def test_a_file_size_limit_destroys_nothing(path, room):
    limits = f"""
fill = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, -1))
make_room = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
"""
    check_full_disk([*script(limits + ON_A_FULL_DISK), path])


def test_a_full_disk_destroys_nothing(path, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=256k tmpfs "$1" && cp "$2" "$1" && shift 2 && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", disk, path]
    if subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    ballast = """
ballast = path.with_name("ballast")
fill = lambda: ballast.open("wb", buffering=0).write(bytes(1 << 20))
make_room = ballast.unlink
"""
    check_full_disk([*on_small_disk, *script(ballast + ON_A_FULL_DISK), disk / path.name])


WRITER = """
print(flush=True)
lead()
for count in itertools.count(int(run(store.read_range()).get("count", 0)) + 1):
    text = str(count).encode()
    run(store.commit({"count": text, "big": text * 20_000, f"seen/{count}": text}))
    print(count, flush=True)
"""


async def test_sigkill_loses_nothing_acknowledged(tmp_path):
    path, dice, acknowledged = tmp_path / "state.db", random.Random(1), 0
    for turn in range(15):
        writer = await asyncio.create_subprocess_exec(*script(WRITER), path, stdout=subprocess.PIPE)
        # The first kill falls while the file is being made, and the others among commits.
        output = b"".join([await writer.stdout.readline() for _ in range(2 if turn else 1)])
        await asyncio.sleep(dice.uniform(0, 0.03))
        writer.kill()
        output += (await writer.communicate())[0]
        acknowledged = max([acknowledged, *map(int, output.split())])
        async with leading(path) as (store, _):
            held = await store.read_range()
        count = int(held.pop("count", 0))
        assert count in (acknowledged, acknowledged + 1)
        assert held.pop("big", b"0" * 20_000) == str(count).encode() * 20_000
        assert held == {f"seen/{seen}": str(seen).encode() for seen in range(1, count + 1)}
    assert acknowledged >= 14

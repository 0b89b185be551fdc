import pytest

from poold.store.files import DamagedFile, StateFiles
from poold.wire.term import Term


@pytest.fixture
async def files():
    made = StateFiles()
    yield made
    await made.close()


@pytest.mark.parametrize("left", [b"", bytes(40)], ids=["empty", "zeros"])
async def test_a_power_cut_takes_a_file_back_to_its_last_durable_write_at_worst(files, tmp_path, left):
    path = tmp_path / "state.json"
    for number, durable in enumerate((True, False, True, False, False)):
        await files.write(path, Term("store", number), durable=durable)
    assert (await files.read(path, Term)).number == 4

    path.write_bytes(left)
    assert (await files.read(path, Term)).number == 2

    await files.remove(path)
    assert list(tmp_path.iterdir()) == []


async def test_other_damage_is_not_papered_over(files, tmp_path):
    path = tmp_path / "state.json"
    for durable in (True, False):
        await files.write(path, Term("store", 1), durable=durable)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(DamagedFile, match=r"state\.json is damaged"):
        await files.read(path, Term)

import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.support.pool import ROOT
from tests.support.programs import missing, program


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("upgrade"))


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Gives a folder with the package of that commit in it. It uses this environment's dependencies."""

    @cache
    def unpacked(commit):
        folder = tmp_path_factory.mktemp(commit)
        archive = [program("git", "install git"), "archive", "-o", folder / "poold.tar", commit, "poold"]
        if subprocess.run(archive, cwd=ROOT).returncode:
            missing(f"The commit {commit}", "use a clone with the whole history")
        subprocess.run(["tar", "-xf", "poold.tar"], cwd=folder, check=True)
        return folder

    return unpacked

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pool import ROOT
from tests.support.programs import missing, program

FIRST_RELEASE = "bf272a8"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("upgrade"))


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the first release installed in it. It uses this environment's dependencies."""
    folder = tmp_path_factory.mktemp("released")
    archive = [program("git", "install git"), "archive", "--prefix=poold/", "-o", folder / "poold.tar", FIRST_RELEASE]
    if subprocess.run(archive, cwd=ROOT).returncode:
        missing(f"The commit {FIRST_RELEASE}", "use a clone with the whole history")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", "./poold.tar"]
    subprocess.run(install, cwd=folder, check=True)
    return folder / "site"


@pytest.fixture
def old(released):
    """The options of a node that runs the first release."""
    return {"env": {"PYTHONPATH": str(released)}}

"""Daemons of earlier releases, and their upgrade."""

import shutil

from tests.support.commands import poold
from tests.support.pool import ROOT

FIRST, PREVIOUS = "bf272a8", "e8df21c"


def install(source, node):
    """Replace the package that the node runs, as pip would."""
    site = node.folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(source / "poold", site / "poold")
    node.env["PYTHONPATH"] = str(site)


async def start_from(source, nodes, name=None, **options):
    install(source, node := nodes.make(name, **options))
    return await node.start()


async def upgrade(node):
    install(ROOT, node)
    await poold(node, "restart")

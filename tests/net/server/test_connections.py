"""Which connection is closed when there is no room for a new one."""

import asyncio
import socket

from aiohttp import web

from poold.net.server import connections as module
from poold.net.server.connections import Connection, Connections
from tests.support.waiting import until


async def test_a_client_whose_request_is_on_its_way_is_spared_once(monkeypatch):
    monkeypatch.setattr(module, "_GRACE_S", 0)
    connections, clients, opened = Connections(), [], []
    for _ in range(3):
        client, accepted = socket.socketpair()
        clients.append(client)
        opened.append(Connection(web.Server(lambda request: asyncio.sleep(0)), None, connections))
        opened[-1].open(accepted, None, None)
    await until(lambda: all(each.transport for each in opened))
    sending, silent, _ = opened

    clients[0].send(b"POST / HT")
    assert connections.make_room(close_idle=True)
    assert (sending in connections.open, silent in connections.open) == (True, False)

    assert connections.make_room(close_idle=True) and connections.make_room(close_idle=True)
    assert not connections.open
    for client in clients:
        client.close()


async def test_refused_bodies_are_read_one_piece_in_each_turn_of_the_loop():
    connections, reading = Connections(), []

    class Sender:
        def is_closing(self):
            return self is senders[1]

        def pause_reading(self):
            reading.remove(self)

        def resume_reading(self):
            reading.append(self)

    reading += (senders := [Sender() for _ in range(4)])
    for each in senders:
        connections.discard_in_turn(each)
    read = []
    for _ in range(8):
        await asyncio.sleep(0)
        assert len(reading) <= 1
        for each in list(reading):
            read.append(senders.index(each))
            connections.discard_in_turn(each)

    assert read[:6] == [0, 2, 3, 0, 2, 3]

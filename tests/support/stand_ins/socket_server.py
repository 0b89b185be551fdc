"""A server made with the `websockets` library: `python socket_server.py SOCKET`, with its key in $KEY."""

import asyncio
import json
import os
import sys

from websockets.asyncio.server import unix_serve
from websockets.exceptions import ConnectionClosed

closes = []
flooded = 0


def check(connection, request):
    if request.headers.get("Authorization") != f"Bearer {os.environ['KEY']}":
        return connection.respond(401, "no key")
    if request.path == "/ws/moved":
        moved = connection.respond(302, "")
        moved.headers["Location"] = "/unlisted"
        return moved
    return connection.respond(200, "ok") if request.path == "/health" else None


async def talk(socket):
    global flooded
    try:
        while True:
            message = await socket.recv()
            if message == "state":
                headers = dict(socket.request.headers)
                state = {"path": socket.request.path, "headers": headers, "closes": closes, "flooded": flooded}
                await socket.send(json.dumps(state))
            elif message == "bye":
                await socket.close(4001, "as asked")
            while message == "flood":
                await socket.send(bytes(1 << 20))
                flooded += 1
            if message not in ("state", "bye"):
                await socket.send(message)
    except ConnectionClosed:
        closes.append(socket.close_code)


def choose(_, offers):
    return "echo" if "echo" in offers else None


async def main():
    async with unix_serve(talk, sys.argv[1], process_request=check, select_subprotocol=choose, max_size=None) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())

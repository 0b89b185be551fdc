"""Run in place of vLLM: passes every connection on to a vLLM that already runs at the Unix socket in argv[1].

So a daemon with simulated GPUs can make real vLLM take turns. On a CPU alone, a sleep would free nothing.
"""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(source, sink):
    with suppress(ConnectionError), closing(sink):
        while data := await source.read(65536):
            sink.write(data)


async def forward(client_reader, client_writer):
    engine_reader, engine_writer = await asyncio.open_unix_connection(sys.argv[1])
    await asyncio.gather(copy(client_reader, engine_writer), copy(engine_reader, client_writer))


async def main():
    server = await asyncio.start_server(forward, "127.0.0.1", sys.argv[sys.argv.index("--port") + 1])
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())

"""A proxy on loopback that puts off each answer: `python delaying.py PORT UPSTREAM_PORT`.

A line on its input sets the delay, in seconds. It prints how many requests it has seen.
"""

import asyncio
import sys

delay, requests = 0.0, 0


async def relay(client_reader, client_writer):
    server_reader, server_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    has_asked = False

    async def forward(reader, writer, is_answer):
        global requests
        nonlocal has_asked
        try:
            while data := await reader.read(1 << 20):
                if is_answer and has_asked:
                    requests += not data.startswith(b"HTTP/1.1 100")
                    await asyncio.sleep(delay)
                has_asked = not is_answer
                writer.write(data)
                await writer.drain()
        finally:
            writer.close()

    directions = (client_reader, server_writer, False), (server_reader, client_writer, True)
    await asyncio.gather(*(forward(*each) for each in directions), return_exceptions=True)


async def main():
    global delay
    await asyncio.start_server(relay, "127.0.0.1", int(sys.argv[1]), limit=1 << 20)
    while line := await asyncio.to_thread(sys.stdin.readline):
        delay = float(line)
        print(requests, flush=True)


asyncio.run(main())

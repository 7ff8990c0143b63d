"""A proxy on loopback that puts off each answer: `python delaying.py PORT UPSTREAM_PORT`.

A line on its input sets the delay in seconds, and the bytes a second that may pass each way. It
prints how many requests it has seen.
"""

import asyncio
import math
import sys
import time

delay, rate, requests = 0.0, math.inf, 0
busy_until = [0.0, 0.0]  # of the link in each direction, which all connections share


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
                # A moment's credit makes up for sleeps that last too long.
                start = max(busy_until[is_answer], time.monotonic() - 0.005)
                busy_until[is_answer] = start + len(data) / rate
                if (wait := busy_until[is_answer] - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                writer.write(data)
                await writer.drain()
        finally:
            writer.close()

    directions = (client_reader, server_writer, False), (server_reader, client_writer, True)
    await asyncio.gather(*(forward(*each) for each in directions), return_exceptions=True)


async def main():
    global delay, rate
    await asyncio.start_server(relay, "127.0.0.1", int(sys.argv[1]), limit=1 << 20)
    while line := await asyncio.to_thread(sys.stdin.readline):
        delay, rate = map(float, line.split())
        print(requests, flush=True)


asyncio.run(main())

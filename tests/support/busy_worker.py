"""A stand-in worker in a process of its own, whose event loop a request can block.

Its argument is the peer timeout. A request's body is the seconds to block for.
"""

import asyncio
import ctypes
import sys

from harness.app_backend import serving_app
from kvrelay.net.network import Network


async def app(scope, receive, send):
    body = (await receive())["body"]
    ctypes.PyDLL(None).sleep(int(body))  # It keeps the GIL, as a long serialisation does.
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": body})


async def main(peer_timeout_s):
    async with serving_app(app, 100, Network(peer_timeout_s=peer_timeout_s)) as (_, endpoint):
        print(f"serving at {endpoint}")
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1])))

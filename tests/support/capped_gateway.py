"""A gateway in a process of its own, which is killed if it outgrows a cap on its memory."""

import asyncio
import contextlib
import re
from pathlib import Path

import httpx

from harness.processes import KVRELAY, Process, free_port
from kvrelay.net.addresses import LOOPBACK, Address

MIB = 1 << 20


class CappedGateway:
    def __init__(self, process, http_address, grpc_address, http):
        self.http_address, self.grpc_address, self.http = http_address, grpc_address, http
        self._process, self._proc = process, Path(f"/proc/{process.popen.pid}")

    @contextlib.asynccontextmanager
    async def within(self, growth_mib, seconds):
        """Fails if the process ever grows by more than this, or the block takes longer."""
        (self._proc / "clear_refs").write_text("5")  # Resets the peak.
        before = self._peak_mib()

        async def kill_if_far_over():
            while (grown := self._peak_mib() - before) < 2 * growth_mib + 100:
                await asyncio.sleep(0.02)
            self._process.kill()
            raise AssertionError(f"the gateway grew by {grown} MiB")

        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            guard = group.create_task(kill_if_far_over())
            yield
            guard.cancel()
        assert (grown := self._peak_mib() - before) <= growth_mib, f"it grew by {grown} MiB"

    def _peak_mib(self):
        return int(re.search(r"VmHWM:\s*(\d+)", (self._proc / "status").read_text())[1]) >> 10


@contextlib.asynccontextmanager
async def capped_gateway(registry_address, folder, **variables):
    """Waits until it has a decode worker."""
    addresses = [Address(LOOPBACK, free_port()) for _ in range(2)]
    command = [*KVRELAY, "gateway", "--registry", registry_address, "--drain-seconds", 0]
    command += ["--port", addresses[0].port, "--grpc-port", addresses[1].port]
    process = Process(command, folder / "gateway.log", **variables)
    try:
        url = f"http://{addresses[0]}"
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            async with asyncio.timeout(60):
                while True:
                    with contextlib.suppress(httpx.TransportError):
                        if (await http.get("/ready")).is_success:
                            break
                    await asyncio.sleep(0.1)
            yield CappedGateway(process, *addresses, http)
    finally:
        process.kill()

from pathlib import Path

import msgspec

from kvrelay.addresses import LOOPBACK
from kvrelay_worker.transports import AUTO
from kvrelay_worker.transports.base import Listen

DEFAULT_PIN_LEASE_S = 30.0


class ConnectorSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Reaches the engine's processes as vLLM's `kv_connector_extra_config`."""

    registry: str
    worker_id: str
    host: str = LOOPBACK
    advertise_host: str = LOOPBACK
    # 0 picks a free port. Rank r serves its blocks at data_port + r.
    owner_port: int = 0
    data_port: int = 0
    transport: str = AUTO
    pin_lease_seconds: float = DEFAULT_PIN_LEASE_S
    # A private folder that `kvrelay worker` shares with its engine.
    control_dir: str

    def listen(self, rank: int) -> Listen:
        return Listen(
            rank, self.host, self.advertise_host, self.data_port and self.data_port + rank
        )

    @property
    def control_socket(self) -> Path:
        return Path(self.control_dir, "control")

    @property
    def error_file(self) -> Path:
        """Where the engine leaves a SetupError, since vLLM tells its parent only that it failed."""
        return Path(self.control_dir, "error")

from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.addresses import LOOPBACK
from kvrelay_worker.ascend.devices import DeviceHints
from kvrelay_worker.transports import AUTO
from kvrelay_worker.transports.base import DEFAULT_PULL_TIMEOUT_S, RankSettings

DEFAULT_PIN_LEASE_S = 30.0

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]


class ConnectorSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Reaches the engine's processes as vLLM's `kv_connector_extra_config`."""

    registry: str
    worker_id: str
    host: str = LOOPBACK
    advertise_host: str = LOOPBACK
    # 0 picks a free port. Rank r serves its blocks at data_port + r.
    owner_port: Port = 0
    data_port: Port = 0
    transport: str = AUTO
    pin_lease_seconds: Seconds = DEFAULT_PIN_LEASE_S
    pull_timeout_seconds: Seconds = DEFAULT_PULL_TIMEOUT_S
    device_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    device_ips: tuple[str, ...] = ()
    rank_table: str = ""
    hccn_tool: str = ""
    # A private folder that `kvrelay worker` shares with its engine. Empty in any other vLLM.
    control_dir: str = ""
    hosts_registry: bool = False
    engine_index: int = 0

    def for_engine(self, index: int, num_ranks: int) -> "ConnectorSettings":
        """Under data parallelism, each engine is a worker of its own, with the next ports."""
        if index == 0:
            return self
        return msgspec.structs.replace(
            self,
            worker_id=f"{self.worker_id}-dp{index}",
            owner_port=self.owner_port and self.owner_port + index,
            data_port=self.data_port and self.data_port + index * num_ranks,
            engine_index=index,
        )

    def for_rank(self, rank: int) -> RankSettings:
        return RankSettings(
            rank=rank,
            host=self.host,
            advertise_host=self.advertise_host,
            port=self.data_port and self.data_port + rank,
            pull_timeout_s=self.pull_timeout_seconds,
            hints=DeviceHints(self.device_ids, self.device_ips, self.rank_table, self.hccn_tool),
        )

    @property
    def has_front_end(self) -> bool:
        return bool(self.control_dir)

    @property
    def control_socket(self) -> Path:
        return Path(self.control_dir, f"control-{self.engine_index}")

    @property
    def error_file(self) -> Path:
        """Where the engine leaves a SetupError, since vLLM tells its parent only that it failed."""
        return Path(self.control_dir, "error")

"""The `datadist` transport: one-sided reads between Ascend NPUs, through llm_datadist."""

from kvrelay_worker.transports.datadist.transport import DatadistTransport

__all__ = ["DatadistTransport"]

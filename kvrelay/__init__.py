"""kvrelay's shared library. Programs use `Client` and the messages in `kvrelay.v1`."""

from typing import TYPE_CHECKING

__all__ = ["Client"]

if TYPE_CHECKING:
    from kvrelay.client import Client
else:
    # Every command imports this package, and few need gRPC, which is slow to import.
    def __getattr__(name):
        if name != "Client":
            raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")
        from kvrelay.client import Client

        return Client

    def __dir__():
        return [*globals(), *__all__]

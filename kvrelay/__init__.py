"""kvrelay's shared library. Programs use `Client` and the messages in `kvrelay.v1`."""

from kvrelay.client import Client

__all__ = ["Client"]

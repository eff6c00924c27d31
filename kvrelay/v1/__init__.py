"""Stubs generated from protos/kvrelay/v1 by `make stubs`."""

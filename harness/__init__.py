"""Starts real fleets, servers and models on this machine, for the tests and the benchmarks."""

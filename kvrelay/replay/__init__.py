"""Runs the policy of `kvrelay.scheduling` on modelled engines, in virtual time. No I/O.

`fleet.Replay` plays a `trace` through a fleet of `engine`s, and an `outcome` judges the run.
`sizing` repeats that to find how many workers the load needs.
"""

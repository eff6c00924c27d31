"""Which prompts an engine computes next, how many of their tokens, and on which worker.

Each engine learns how long its steps take (`step_time`), and every choice here reads that one
model. Nothing here does I/O or reads a clock, so `kvrelay.replay` runs it in virtual time.
"""

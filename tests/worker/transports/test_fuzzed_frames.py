"""The fuzzer's seeds, and each input that it has found a fault with."""

from pathlib import Path

import pytest

from tests.fuzz import frames

FOUND = sorted((Path(frames.__file__).parent / "found").iterdir())


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.name)
def test_input_that_once_broke_the_data_path(path):
    frames.Target()(path.read_bytes())


def test_every_truncation_of_a_good_frame_is_harmless():
    target = frames.Target()
    for seed in frames.seeds():
        for length in range(len(seed) + 1):
            target(seed[:length])

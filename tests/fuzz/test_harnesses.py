"""A few inputs to each harness, so that they keep up with the code. `make fuzz` runs them long."""

import random

import pytest

from tests.fuzz import entries, headers, logs, replies, weights


@pytest.mark.parametrize(
    "harness", [replies, entries, logs, headers, weights], ids=lambda module: module.__name__
)
def test_it_holds_for_seeded_inputs(harness):
    for seed in range(60):
        harness.check(random.Random(seed).randbytes(99))

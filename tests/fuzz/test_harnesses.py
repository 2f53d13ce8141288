"""A few inputs to each harness, so that they keep up with the code. `make fuzz` runs them long."""

import random

import pytest

from tests.fuzz import entries, headers, logs, replies, weights
from tests.fuzz.choices import Choices


@pytest.mark.parametrize(
    "harness", [replies, entries, logs, headers, weights], ids=lambda module: module.__name__
)
def test_it_holds_for_seeded_inputs(harness):
    for seed in range(60):
        harness.check(random.Random(seed).randbytes(99))


def test_a_state_that_is_cut_after_its_label_is_not_listed_as_a_block():
    entries.in_valkey(Choices(random.Random(27968).randbytes(128)))

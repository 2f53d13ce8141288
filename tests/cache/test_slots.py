"""Layer groups that share one buffer."""

import random

import pytest

from reprise.cache.layout import Layout
from reprise.cache.sequence import RetentionPriority
from reprise.cache.slots import SlotMap
from tests.engine.rig import Memory, Rig
from tests.support import tokens

MIXED = Layout(block=2, window_block=5, window=8, state=11)


@pytest.mark.parametrize(
    "layout", [Layout(2, 11, 8), Layout(3, state=40), Layout(0, 7, 8, 3), Layout(5, 3, 8, 2), MIXED]
)
def test_whatever_fits_the_budget_is_placed_and_survives_every_move(layout):
    draw, slots, memory = random.Random(0), SlotMap(layout, 30), Memory(layout, 30, 1)
    sizes, live = [addresses.step for addresses in layout.slots(30)], []
    moves = 0
    for owner in range(1500):
        # One group is favoured at a time, so that the whole buffer passes between them.
        group = draw.choice([*range(len(sizes)), *[owner // 150 % len(sizes)] * 20])
        while sum(sizes[other] for other, _ in live) + sizes[group] > layout.budget(30):
            slots.remove(*live.pop(draw.randrange(len(live))))
        slots.add(group, owner)
        while slots.copies:
            source, target = slots.copies.pop(0)
            moves += source is not None
            memory.copy(source, target)
        memory[slots.find(group, owner)] = [owner]
        live.append((group, owner))
        assert all(memory[slots.find(*entry)] == [entry[1]] for entry in live)
    assert moves


def test_a_model_with_windows_and_states_resumes_only_where_it_has_both():
    rig, text = Rig(blocks=40, layout=MIXED), tokens(100)
    first = rig.add(text, resume_points={50: RetentionPriority.HIGH})
    rig.finish()
    # The windows are all there, so the states decide.
    assert [rig.pool.match(first.chain, end).tokens for end in (49, 70, 100)] == [0, 50, 100]

    # Another prompt takes the room of the windows that no resume point needs.
    rig.serve(tokens(70, 1))
    assert [rig.pool.match(first.chain, end).tokens for end in (49, 70, 100)] == [0, 50, 100]
    # Without its window, a state is of no use.
    windows, _ = rig.pool._groups
    windows.drop(rig.pool.match(first.chain, 100).blocks[-2])
    assert rig.serve([*text, 7]) == 50
    assert rig.serve([*text, 8]) == 100


def test_the_longest_sequence_that_fits_runs_in_a_pool_full_of_others():
    rig = Rig(blocks=20, layout=MIXED)
    for seed in range(30):
        rig.serve(tokens(1 + seed % 7, seed))
    longest = tokens(MIXED.longest(20) * rig.size, 99)
    assert rig.serve(longest[:20]) == 0
    assert rig.serve(longest) == 20

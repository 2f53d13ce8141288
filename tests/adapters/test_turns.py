"""With one adapter at a time, every request still gets its turn, and none waits needlessly."""

import random

from reprise.engine.queue import LOOKAHEAD, MAX_OVERTAKES
from tests.engine.rig import Rig
from tests.support import tokens


def busy_with_one_adapter():
    rig = Rig(blocks=300)
    rig.add(tokens(4), 400, adapter="running")
    rig.step()
    return rig


def starts_at_once(rig, seed, **options):
    sequence = rig.add(tokens(4, seed), **options)
    return sequence in rig.step().admitted


def test_a_free_turn_goes_to_the_adapter_that_waited_though_its_tenant_is_busier():
    rig = Rig(blocks=300)
    rig.add(tokens(4), 400, "busy")
    rig.add(tokens(4, 1), 3, "other", adapter="a")
    rig.step()
    waiting, sent = rig.add(tokens(4, 2), 1, "busy", adapter="b"), 0
    while waiting not in rig.admitted:
        if sum(sequence.adapter == "a" for sequence in rig.lengths) < 2:
            rig.add(tokens(4, sent := sent + 1), 3, "other", adapter="a")
        rig.step()
    assert MAX_OVERTAKES <= sent <= MAX_OVERTAKES + 3


def test_a_request_that_has_left_holds_nobody_up():
    rig = busy_with_one_adapter()
    waiting = rig.add(tokens(4, 1), adapter="other")
    rig.step()
    rig.remove(waiting)
    assert all(starts_at_once(rig, n, adapter="running") for n in range(MAX_OVERTAKES + 2))


def test_the_base_model_waits_for_no_adapter():
    rig = busy_with_one_adapter()
    for seed in range(2 * LOOKAHEAD):
        rig.add(tokens(4, seed), adapter="other")
    assert all(starts_at_once(rig, seed) for seed in range(MAX_OVERTAKES + 2))
    assert rig.scheduler.num_waiting == 2 * LOOKAHEAD


def test_any_mix_ends_and_runs_one_adapter_at_a_time():
    rng, rig = random.Random(0), Rig(blocks=12)
    for seed in range(1500):
        adapter = rng.choice([None, "a", "a", "b", "c"])
        rig.add(
            tokens(rng.randint(1, 12), seed), rng.randint(1, 9), rng.choice("xy"), adapter=adapter
        )
        if rng.random() < 0.3:
            rig.remove(rng.choice(list(rig.lengths)))
        assert rig.step().spans or not rig.lengths
        assert len({sequence.adapter for sequence in rig.scheduler.running} - {None}) <= 1
    rig.finish()
    assert rig.scheduler.num_waiting == 0

import pytest

from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.pins import MAX_PINS, Pin, Pins
from tests.engine.rig import Rig
from tests.support import tokens

P = tokens(12)


@pytest.fixture
def rig():
    return Rig(blocks=10)


def pin(prompt, expires=100, explicit=False, tenant=""):
    return Pin(tenant, tenant, Chain(Namespace(tenant).root, prompt, 4), expires, explicit)


def flood(rig):
    for seed in range(1, 9):
        rig.serve(tokens(20, seed))


def test_a_pin_outlasts_a_flood_until_it_expires(rig):
    pins = Pins(rig.pool, quota=5)
    rig.serve([*P, 1])
    pins.add(pin(P))
    for now, kept in ((99, 12), (100, 0)):
        pins.expire(now)
        flood(rig)
        assert rig.serve([*P, 2]) == kept


def test_a_pin_gives_way_to_a_request_tail_first_and_then_holds_again(rig):
    Pins(rig.pool, quota=5).add(pin(P))
    rig.serve([*P, 1])
    rig.serve(tokens(32, 1))
    assert rig.serve([*P, 1]) == 8
    flood(rig)
    assert rig.serve([*P, 2]) == 12


def test_the_quota_counts_shared_blocks_once_and_is_each_tenants_own(rig):
    pins = Pins(rig.pool, quota=4)
    assert pins.add(pin(P, explicit=True)).pin
    assert pins.add(pin(P[:8] + [1] * 4, explicit=True)).pin
    assert not pins.add(pin([2] * 4, explicit=True)).pin
    assert not pins.add(pin([2] * 4)).pin
    assert pins.add(pin([2] * 4, tenant="other")).pin
    assert rig.pool.pinned == 5


def test_implicit_pins_make_room_for_new_ones(rig):
    pins = Pins(rig.pool, quota=4)
    soon, late = pin([1] * 8, expires=10), pin([2] * 4, expires=20)
    for each in (late, soon):
        pins.add(each)
    assert pins.add(pin(P)).displaced == [soon]
    assert pins.add(pin(tokens(40, 1))).pin.blocks == 4


def test_the_number_of_pins_is_bounded(rig):
    pins = Pins(rig.pool, quota=10**6)
    for number in range(2 * MAX_PINS):
        pins.add(pin([number] * 4))
    assert len(pins.of()) == rig.pool.pinned == MAX_PINS


def test_only_an_explicit_pin_can_shorten_an_existing_one(rig):
    pins = Pins(rig.pool, quota=5)
    expiries = [pins.add(pin(P, *again)).pin.expires for again in ([50], [10], [70], [20, True])]
    assert expiries == [50, 50, 70, 20]
    pins.expire(20)
    assert not rig.pool.pinned

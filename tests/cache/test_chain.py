import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.cache.chain import Chain, root_key

ROOT = root_key("", None)
bits = st.lists(st.integers(0, 1), min_size=6, max_size=12)


@given(bits, bits, st.integers(1, 3))
def test_keys_are_equal_just_when_prefixes_are(a, b, size):
    for blocks in range(min(len(a), len(b)) // size + 1):
        same_key = Chain(ROOT, a, size).key(blocks) == Chain(ROOT, b, size).key(blocks)
        assert same_key == (a[: blocks * size] == b[: blocks * size])


def test_no_salt_spells_another_tenant():
    pairs = [("", None), ("a", None), ("", "a"), ("ab", None), ("a", "b"), ("", "ab"), ("b", "a")]
    assert len({root_key(*pair) for pair in pairs}) == len(pairs)


def test_a_copy_grows_apart_from_its_source():
    source = Chain(ROOT, [1, 2, 3, 4], 2)
    source.key(2)
    copy = source.copy(3)
    copy.tokens.append(9)
    assert copy.key(2) == Chain(ROOT, [1, 2, 3, 9], 2).key(2) != source.key(2)


def test_a_block_that_is_not_full_has_no_key():
    chain = Chain(root_key("", None), [1, 2, 3], 2)
    with pytest.raises(IndexError):
        chain.key(2)
    chain.tokens.append(4)
    assert chain.key(2) == Chain(root_key("", None), [1, 2, 3, 4], 2).key(2)

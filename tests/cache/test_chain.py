from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace, ids_of, length_of, parent_of, state_label

ROOT = Namespace().root
bits = st.lists(st.integers(0, 1), min_size=6, max_size=12)


@given(bits, bits, st.integers(1, 3))
def test_keys_are_equal_just_when_prefixes_are(a, b, size):
    for blocks in range(min(len(a), len(b)) // size + 1):
        same_key = Chain(ROOT, a, size).key(blocks) == Chain(ROOT, b, size).key(blocks)
        assert same_key == (a[: blocks * size] == b[: blocks * size])


def test_no_salt_spells_another_tenant():
    pairs = [("", None), ("a", None), ("", "a"), ("ab", None), ("a", "b"), ("", "ab"), ("b", "a")]
    assert len({Namespace(*pair).root for pair in pairs}) == len(pairs)


def test_a_copy_grows_apart_from_its_source():
    source = Chain(ROOT, [1, 2, 3, 4], 2)
    source.key(2)
    copy = source.copy(3)
    copy.tokens.append(9)
    assert copy.key(2) == Chain(ROOT, [1, 2, 3, 9], 2).key(2) != source.key(2)


def test_a_block_that_is_not_full_has_no_key():
    chain = Chain(Namespace().root, [1, 2, 3], 2)
    with pytest.raises(IndexError):
        chain.key(2)
    chain.tokens.append(4)
    assert chain.key(2) == Chain(Namespace().root, [1, 2, 3, 4], 2).key(2)


@given(bits, bits, st.integers(0, 6), st.integers(1, 3))
def test_the_cache_knows_a_position_by_its_id_and_not_by_its_token(tokens, ids, count, size):
    chain = Chain(ROOT, tokens, size, prompt_ids=ids[:count]).copy(len(tokens))
    plain = Chain(ROOT, ids[:count] + tokens[count:], size)
    assert list(chain.tokens) == tokens
    assert chain.common(plain, len(tokens)) == len(tokens)
    for stop in range(len(tokens) + 1):
        assert chain.label(stop // size, stop) == plain.label(stop // size, stop)


def test_the_bytes_of_a_label_are_those_of_stored_format_1():
    root = Namespace("tenant", "salt").root
    assert root == sha256(b"\0" + sha256(b"tenant").digest() + sha256(b"salt").digest()).digest()
    (label,) = Chain(root, [1, 258], 2).labels(1)
    assert label == root + bytes([1, 0, 0, 0, 2, 1, 0, 0])
    assert (parent_of(label), list(ids_of(label)), length_of(label)) == (root, [1, 258], 2)
    assert state_label(root) == root + b"extra"

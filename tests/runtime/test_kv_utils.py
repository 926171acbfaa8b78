"""The values in the first four tests are those of LiteRT-LM's own tests."""

import numpy as np
import pytest

import everlite
from everlite import kv_utils as kv


def counting(*shape, dtype="float32"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def test_the_trigger_fires_one_slot_before_full():
    assert kv.should_delete_kv_cache_tokens(10, 1, 10)
    assert not kv.should_delete_kv_cache_tokens(10, 5, 10)
    assert not kv.should_delete_kv_cache_tokens(10, 2, 10)
    assert (kv.should_delete_kv_cache_tokens(0, 0, 0), kv.should_delete_kv_cache_tokens(0, 0, 1)) == (False, True)
    for step, start in [(1, 2), (-1, -2), (1, -1)]:
        with pytest.raises(everlite.Error):
            kv.should_delete_kv_cache_tokens(step, start, 10)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "float16", "float32"])
def test_deleting_if_needed(dtype):
    buffers = {"cache_k_": counting(1, 1, 5, 2, dtype=dtype)}
    assert kv.delete_tokens_if_needed(buffers, 2, 1, 3, 0, 5) == (False, 0)
    assert buffers["cache_k_"].ravel().tolist() == list(range(1, 11))
    assert kv.delete_tokens_if_needed(buffers, 2, 1, 4, 0, 5) == (True, 2)
    assert buffers["cache_k_"].ravel().tolist() == [1, 2, 7, 8, 9, 10, 0, 0, 0, 0]


@pytest.mark.parametrize("names", [("kv_cache_k_0", "kv_cache_v_0"), ("k_cache_0", "v_cache_0")])
def test_keys_and_values_have_their_own_axes(names):
    zeros, rows = [0] * 10, counting(8, 5).tolist()
    for retain, keys, values in [
        (0, [*range(11, 21), *zeros, *range(31, 41), *zeros], [[c, d, e, 0, 0] for _, _, c, d, e in rows]),
        (
            1,
            [*range(1, 6), *range(16, 21), *zeros, *range(21, 26), *range(36, 41), *zeros],
            [[a, d, e, 0, 0] for a, _, _, d, e in rows],
        ),
    ]:
        buffers = {name: counting(2, 1, 4, 5) for name in names}
        kv.delete_tokens_from_kv_cache(buffers, 2, retain)
        assert buffers[names[0]].ravel().tolist() == keys
        assert buffers[names[1]].reshape(8, 5).tolist() == values


def test_other_axes_and_the_edges():
    buffers = {"cache_k_": counting(10), "cache_v_": counting(2, 5)}
    kv.delete_tokens_from_kv_cache(buffers, 0, 5, axes=(0, 1))
    kv.delete_tokens_from_kv_cache(buffers, 2, 0, axes=(0, 1))
    assert buffers["cache_k_"].tolist() == [*range(3, 11), 0, 0]
    assert buffers["cache_v_"].tolist() == [[3, 4, 5, 0, 0], [8, 9, 10, 0, 0]]
    kv.delete_tokens_from_kv_cache(buffers, 4, 1, axes=(0, 1))
    assert buffers["cache_v_"].tolist() == [[3, 0, 0, 0, 0], [8, 0, 0, 0, 0]]


def test_names():
    assert all(map(kv.is_kv_cache_tensor, ["kv_cache_k_0", "kv_cache_r_3", "k_cache_1", "v_cache_1"]))
    assert not any(map(kv.is_kv_cache_tensor, ["tokens", "cache_k_0", "my_kv_cache_0", None]))


@pytest.mark.parametrize(
    ("second", "drop", "retain", "options", "saying"),
    [
        ({"cache_": counting(1, 1, 2, 5)}, 1, 1, {}, "not a key or value cache"),
        ({"cache_v_0": counting(1, 1, 8, 4)}, 3, 2, {}, "too few"),
        ({"cache_v_0": counting(8, 8)}, 1, 1, {}, "token axis"),
        ({"cache_v_0": counting(1, 1, 8, 8, dtype="float64")}, 1, 1, {}, "NumPy array of"),
        ({"cache_v_0": np.broadcast_to(np.float32(1), (1, 1, 8, 8))}, 1, 1, {}, "writable"),
        ({}, -1, 1, {}, "num_tokens_to_drop"),
        ({}, 1, -1, {}, "init_tokens_to_retain"),
        ({"cache_k_1": counting(1, 1, 8, 8, dtype="int8")}, 1, 1, {"rotary": everlite.Rotary([1.0])}, "floats"),
        ({"cache_k_1": counting(1, 1, 8, 8)}, 1, 1, {"rotary": [None]}, "none for cache_k_1"),
    ],
)
def test_an_error_changes_nothing(second, drop, retain, options, saying):
    first = counting(1, 1, 8, 8)
    with pytest.raises(everlite.Error, match=saying):
        kv.delete_tokens_from_kv_cache({"cache_k_0": first, **second}, drop, retain, **options)
    assert (first == counting(1, 1, 8, 8)).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_moved_keys_look_as_if_they_were_written_where_they_are(dtype, tolerance):
    def rotated(keys):  # channels 8 and 9 do not turn
        angles = np.arange(len(keys))[:, None] * 100.0 ** -(np.arange(4) / 4)
        turned = (keys[:, :4] + 1j * keys[:, 4:8]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag, keys[:, 8:]]).astype(dtype)

    plain = np.random.default_rng(0).normal(size=(20, 10))
    buffers = {"kv_cache_k_0": rotated(plain)[None, None], "kv_cache_k_1": plain.astype(dtype)[None, None]}
    kv.delete_tokens_from_kv_cache(buffers, 7, 2, rotary=[everlite.Rotary.from_base(100, 8), None])
    left = np.delete(plain, range(2, 9), 0)
    np.testing.assert_allclose(buffers["kv_cache_k_0"][0, 0, :13], rotated(left), atol=tolerance)
    assert (buffers["kv_cache_k_1"][0, 0, :13] == left.astype(dtype)).all()

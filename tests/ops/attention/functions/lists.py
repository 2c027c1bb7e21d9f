"""Checks of lists and of dropout that need only NumPy."""

import numpy as np

import cubind as cb
from cubind._ops.attention.functions.function import Function


def assert_exact(mask, visible):
    """`visible` is bool [batch, heads, q_len, kv_len]."""
    indices, counts, words = (
        np.asarray(x.cpu() if hasattr(x, "cpu") else x) for x in (mask.indices, mask.counts, mask._whole)
    )

    def by_block(reduce):
        rows = reduce.reduceat(visible, np.arange(0, visible.shape[2], mask.block_size), 2)
        return reduce.reduceat(rows, np.arange(0, visible.shape[3], mask.block_size), 3)

    listed, whole = by_block(np.logical_or), by_block(np.logical_and)
    expected = cb.BlockMask.from_dense(listed)
    np.testing.assert_array_equal(counts, expected.counts)
    np.testing.assert_array_equal(indices, expected.indices[..., : indices.shape[-1]])
    bits = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    np.testing.assert_array_equal(bits[..., : whole.shape[-1]], whole)


def check_documents(backend=None, q_len=200, kv_len=2200):
    """In NumPy, which cannot trace an index. Documents with every third diagonal hidden in the first head."""
    del backend  # Both have the same kernels.
    ids = np.arange(max(q_len, kv_len))[None] // np.array([[150], [2100]]) << np.array([[0], [32]])
    text = "v1;array long 2;batch;head;query;key;load 0 0 2;load 0 0 3;eq 4 5;sub 2 3;constant int 3;mod 7 8;"
    text += "add 9 1;constant int 0;ne 10 11;and 6 12"
    mask = cb.BlockMask.from_function(Function((ids,), text), q_len, kv_len, batch=2, heads=2, block_size=64, like=ids)
    b, h, i, j = np.ix_(*map(np.arange, (2, 2, q_len, kv_len)))
    assert_exact(mask, (ids[b, i] == ids[b, j]) & ((i - j) % 3 + h != 0))


def kept_pairs(sizes, dropout, seed):
    """What dropout multiplies each weight by, read from equal weights of one-hot values on the CPU."""
    *rows, kv_len = sizes
    values = np.broadcast_to(np.eye(kv_len, dtype=np.float32), (*rows[:2], kv_len, kv_len))
    q = np.zeros((*rows, kv_len), np.float32)
    return cb.attention(q, values, values, dropout=dropout, seed=seed, layout="bhsd") * kv_len

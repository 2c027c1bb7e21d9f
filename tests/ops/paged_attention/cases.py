"""Seeded cases of paged attention, and its reference in NumPy, written from docs/guides/paged-attention.md."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np

import cubind as cb

JUNK = (-1, -(2**31), 2**31 - 1, 2**27, 2**28)
MLA = {"dim": 576, "v_dim": 512, "shares_values": True}


@dataclasses.dataclass
class Case:
    q: np.ndarray
    k_pages: np.ndarray
    v_pages: np.ndarray
    page_table: np.ndarray
    kv_lengths: np.ndarray
    mask: cb.BlockMask | None = None
    sinks: np.ndarray | None = None
    options: dict = dataclasses.field(default_factory=dict)
    q_offsets: np.ndarray | None = None
    k_scales: np.ndarray | None = None
    v_scales: np.ndarray | None = None

    def arguments(self):
        return self.q, self.k_pages, self.v_pages, self.page_table, self.kv_lengths, self.mask

    def keywords(self):
        """The arrays that are passed by name."""
        return {name: getattr(self, name) for name in ("sinks", "q_offsets", "k_scales", "v_scales")}

    def arrays(self):
        """In the order of the Plan's inputs."""
        mask = () if self.mask is None else (self.mask.indices, self.mask.counts, self.mask.kv_block_sizes)
        sinks, *later = self.keywords().values()
        return [x for x in (*self.arguments()[:-1], sinks, *mask, *later) if x is not None]

    def plan(self, **keywords):
        return cb.paged_attention.plan(
            *self.arguments(), **self.keywords(), return_lse=True, **self.options, **keywords
        )

    def run(self, device="cpu", **keywords):
        """out and lse. On the card it uses no framework, so each array is an allocation of its own."""
        if device == "cpu":
            return self.call()
        return [x.numpy() for x in self.plan(**keywords).run(*map(cb.DeviceArray.from_numpy, self.arrays()))]

    def call(self, **keywords):
        return cb.paged_attention(*self.arguments(), **self.keywords(), return_lse=True, **self.options, **keywords)

    def sequences(self):
        """Each one's rows of q, counted through the batch."""
        if self.q_offsets is None:
            batch, q_len = self.q.shape[:2]
            return [range(entry * q_len, (entry + 1) * q_len) for entry in range(batch)]
        offsets = np.maximum.accumulate(self.q_offsets.clip(0, len(self.q)))
        return list(map(range, offsets[:-1], offsets[1:]))

    def seen(self, entry, head):
        """The page and the slot of each listed key, as often as it is, and which queries of the sequence see it."""
        pages, page_size = self.k_pages.shape[:2]
        kv_len = self.page_table.shape[1] * page_size
        positions = np.arange(kv_len)
        if (mask := self.mask) is not None:
            batch, heads = mask.counts.shape[:2]
            row = entry % batch, head * heads // self.q.shape[-2], 0
            blocks = [positions[:0]]
            for block in mask.indices[row][: max(mask.counts[row], 0)].tolist():
                if 0 <= block * mask.block_size < kv_len:
                    real = positions[block * mask.block_size :][: mask.block_size]
                    if mask.kv_block_sizes is not None:
                        sizes = np.atleast_2d(mask.kv_block_sizes)
                        real = real[: max(sizes[entry % len(sizes), block], 0)]
                    blocks.append(real)
            positions = np.concatenate(blocks)
        page = self.page_table[entry, positions // page_size]
        exists = (page >= 0) & (page < pages)
        positions, page = positions[exists], page[exists]
        own = np.clip(int(self.kv_lengths[entry]), 0, kv_len) + np.arange(-len(self.sequences()[entry]), 0)[:, None]
        left = (self.options.get("window") or (None, None))[0]
        visible = (positions <= own) & (left is None or positions >= own - min(left, kv_len))
        by_any = visible.any(0)
        return page[by_any], positions[by_any] % page_size, visible[:, by_any]

    def dequantized(self, dtype):
        k, v = (
            None if x is None else x.astype(dtype) * (1 if scales is None else scales[:, None].astype(dtype))
            for x, scales in ((self.k_pages, self.k_scales), (self.v_pages, self.v_scales))
        )
        return k, k[..., : self.options["v_dim"]] if v is None else v

    def reference(self, plain=False):
        """In fp64, unless `plain`: then each step's result is rounded to the input type, and softmax is in fp32."""
        wide = np.float32 if plain else np.float64

        def rounded(x):
            return x.astype(self.q.dtype).astype(wide) if plain else x

        heads, dim = self.q.shape[-2:]
        scale, softcap = self.options.get("scale", dim**-0.5), self.options.get("softcap")
        q, (k, v) = self.q.astype(wide).reshape(-1, heads, dim), self.dequantized(wide)
        sinks = np.full(heads, -np.inf, wide) if self.sinks is None else self.sinks.astype(wide)
        out, lse = np.zeros((len(q), heads, v.shape[-1])), np.tile(sinks.astype(float), (len(q), 1))
        for (entry, rows), head in itertools.product(enumerate(self.sequences()), range(heads)):
            *place, visible = self.seen(entry, head)
            keys = *place, head * k.shape[2] // heads
            rows, visible = np.array(rows, int)[visible.any(1)], visible[visible.any(1)]
            logits = rounded(rounded(q[rows, head] @ k[keys].T) * scale)
            if softcap is not None:
                logits = rounded(softcap * rounded(np.tanh(rounded(logits / softcap))))
            logits = np.where(visible, logits, -np.inf)
            top = logits.max(1, initial=sinks[head], keepdims=True)
            total = np.exp(logits - top).sum(1, keepdims=True) + np.exp(sinks[head] - top)
            out[rows, head] = rounded(rounded(np.exp(logits - top) / total) @ v[keys])
            lse[rows, head] = (top + np.log(total))[:, 0]
        return out.reshape(*self.q.shape[:-1], v.shape[-1]), lse.reshape(self.q.shape[:-1]).swapaxes(-1, -2)

    def poisoned(self):
        """With NaN in every key and value that no query sees."""
        unseen = np.ones(self.k_pages.shape[:3], bool)
        heads = self.q.shape[-2]
        for entry, head in np.ndindex(len(self.kv_lengths), heads):
            unseen[(*self.seen(entry, head)[:2], head * unseen.shape[2] // heads)] = False
        k, v = (
            None if x is None else np.where(unseen[..., None], np.array(np.nan, x.dtype), x)
            for x in (self.k_pages, self.v_pages)
        )
        return dataclasses.replace(self, k_pages=k, v_pages=v)

    def assert_accurate(self, results):
        """The contract's rule: twice the error of plain attention, plus a small absolute term."""
        for name, got, want, plain in zip(("out", "lse"), results, self.reference(), self.reference(True), strict=True):
            assert got.dtype == (self.q.dtype if name == "out" else np.float32)
            finite = np.isfinite(want)
            limit = 2 * abs(plain[finite] - want[finite]).max(initial=0) + 2e-5 * abs(want[finite]).max(initial=1)
            np.testing.assert_allclose(np.asarray(got).astype(np.float64), want, rtol=0, atol=limit, err_msg=name)


def random_case(
    lengths,
    *,
    q_len=1,
    heads=(4, 2),
    dim=128,
    v_dim=None,
    shares_values=False,
    fp8=False,
    page_size=16,
    max_pages=None,
    dtype=ml_dtypes.bfloat16,
    lists=None,
    block_size=64,
    padding=None,
    sinks=False,
    wild=False,
    seed=0,
    **options,
):
    """Sequences in shuffled pages, with NaN wherever it may be.

    `lists` is the mask's (batch, heads, max_count), and `padding` the batch shape of its kv_block_sizes. A `wild` case
    has bad pages, indices, counts and block sizes, and duplicates. A list for `q_len` gives offsets.
    """
    rng = np.random.default_rng(seed)
    batch = len(lengths)
    max_pages = -(-max(lengths) // page_size) + 1 if max_pages is None else max_pages
    pages = batch * max_pages + 1

    def spoiled(values, share, *more_junk):
        junk = rng.choice([*JUNK, *more_junk], values.shape)
        return np.where(rng.random(values.shape) < share * wild, junk, values).astype(np.int32)

    table = spoiled(rng.permutation(pages)[1:].reshape(batch, max_pages), 0.15, pages)
    mask = None
    if lists is not None:
        blocks, shape = -(-max_pages * page_size // block_size), (*lists[:2], 1)
        indices = rng.random((*shape, max(blocks, lists[2]))).argsort(-1)[..., : lists[2]] % max(blocks, 1)
        counts = spoiled(rng.integers(lists[2] * 2 // 3, lists[2] + 1, shape), 0.2, 0, lists[2] + 1)
        sizes = None if padding is None else spoiled(rng.integers(1, block_size + 1, (*padding, blocks)), 0.3, 0)
        mask = cb.BlockMask(spoiled(indices, 0.25, blocks, 0), counts, block_size, sizes)
    more, rows = {}, (batch, q_len)
    if isinstance(q_len, list):
        offsets = np.cumsum([2 * wild, *q_len])
        rows = (offsets[-1] + 3,)
        if wild:  # One that is too large would end all the later sequences.
            offsets[rng.integers(batch)], offsets[-1] = rng.choice(JUNK[:2]), rng.choice([offsets[-1], *JUNK[2:]])
        more["q_offsets"] = offsets.astype(np.int32)
    pool = pages, page_size, heads[1]
    shapes = (*rows, heads[0], dim), (*pool, dim), (*pool, v_dim or dim)
    q, k, v = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    sinks = rng.normal(2, 3, heads[0]).astype(np.float32) if sinks else None
    if fp8:
        k, v = ((32 * x.astype(np.float32)).astype(ml_dtypes.float8_e4m3fn) for x in (k, v))
        more["k_scales"], more["v_scales"] = rng.uniform(0.02, 0.04, (2, heads[1])).astype(np.float32)
    if shares_values:
        v, more["v_scales"], options["v_dim"] = None, None, v_dim
    return Case(q, k, v, table, np.array(lengths, np.int32), mask, sinks, options, **more).poisoned()


def random_serving_case(rng):
    """Of any kind of pages, with any mix of sequences."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, fp8 = rng.integers(1, 7), pick(False, False, True)
    sizes = pick({"dim": 64}, {"dim": 128}, {"dim": 96, "v_dim": 32}, {"dim": 256}, {"dim": 320, "v_dim": 64}, MLA)
    kv_heads, longest = (1, 12) if sizes is MLA else (pick(1, 2, 3), 150)
    q_len = [pick(0, 1, 1, 2, 9, int(rng.integers(longest))) for _ in range(batch)]
    return random_case(
        rng.integers(1, 700, batch).tolist(),
        q_len=pick(q_len, q_len, max(*q_len, 1)),
        heads=(kv_heads * pick(1, 3, 8, 20), kv_heads),
        page_size=pick(1, 7, 8, 16, 48, 256),
        dtype=pick(ml_dtypes.bfloat16, np.float16),
        fp8=fp8,
        sinks=pick(False, True),
        wild=pick(False, True),
        window=pick(None, None, (int(rng.integers(300)), 0)),
        seed=rng.integers(2**31),
        **sizes,
    )


def random_write(kv_heads=2, dim=16, dtype=ml_dtypes.bfloat16, fp8=False, seed=0):
    """The arguments of write_pages. Some slots are outside the pool, and some values past the range of fp8."""
    rng = np.random.default_rng(seed)
    pages = rng.standard_normal((7, 5, kv_heads, dim)).astype(ml_dtypes.float8_e4m3fn if fp8 else dtype)
    slots = rng.permutation([*rng.permutation(35)[:20], *JUNK, 35]).astype(np.int32)
    shape = len(slots), kv_heads, dim
    new = (rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 10, shape)).astype(dtype)
    return pages, new, slots, *([rng.uniform(0.3, 3, kv_heads).astype(np.float32)] if fp8 else [])


def written(pages, new, slots, scales=None):
    """The reference of write_pages."""
    if pages.dtype != new.dtype:
        new = (new.astype(np.float32) / (1 if scales is None else scales[:, None])).clip(-448, 448)
    flat = pages.reshape(-1, *pages.shape[2:]).copy()
    exists = (slots >= 0) & (slots < len(flat))
    flat[slots[exists]] = new[exists]
    return flat.reshape(pages.shape)


def check_write(backend, **choices):
    pages, *rest = random_write(**choices)
    expected = written(pages, *rest)
    assert cb.write_pages(pages, *rest, backend=backend).tobytes() == expected.tobytes()

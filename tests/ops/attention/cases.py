"""Seeded cases that combine every option of attention, and the contract's accuracy rule.

`check(random_case(7), config={...})` runs one under `jax.jit` on the default device, and raises if it is wrong.
"""

import dataclasses
import functools

import jax
import ml_dtypes
import numpy as np

import cubind as cb
from tests.ops.attention.reference import allowed, reference, times_seen

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
CASE_COUNT = 32


@dataclasses.dataclass(eq=False)
class Case:
    """`options` are keywords of `cb.attention`. Without `d_lse`, the gradient flows through `out` alone."""

    name: str
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    d_out: np.ndarray
    d_lse: np.ndarray | None = None
    mask: cb.BlockMask | None = None
    options: dict = dataclasses.field(default_factory=dict)
    unseen: np.ndarray | bool = False
    """Where k and v hold NaN when the op runs."""

    def __str__(self):
        def show(x):
            if isinstance(x, tuple):
                return f"({', '.join(map(show, x))})"
            return str(x.tolist() if x.size < 9 else f"{x.dtype}{list(x.shape)}") if hasattr(x, "shape") else repr(x)

        parts = {"q": self.q, "k": self.k, "v": self.v, **(vars(self.mask) if self.mask else {}), **self.options}
        parts["d_lse"] = self.d_lse
        return f"{self.name} ({', '.join(f'{name}={show(x)}' for name, x in parts.items() if x is not None)})"

    def reference(self, plain=False):
        options = {name: value for name, value in self.options.items() if name != "deterministic"}
        return reference(self.q, self.k, self.v, self.mask, d_out=self.d_out, d_lse=self.d_lse, plain=plain, **options)

    @functools.cached_property
    def references(self):
        return self.reference(), self.reference(plain=True)


def normal_case(name, q_shape, kv_shape, mask=None, dtype="bfloat16", seed=0, v_dim=None, **options):
    """Normally distributed inputs, with these shapes and options."""
    rng = np.random.default_rng(seed)
    shapes = (q_shape, kv_shape, *((*shape[:-1], v_dim or shape[-1]) for shape in (kv_shape, q_shape)))
    arrays = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    return Case(name, *arrays, mask=mask, options=options)


def random_mask(rng, shape, kv_blocks, block_size, wild=False, kv_block_sizes=None):
    """Unsorted lists of any length. Wild ones also have duplicates, bad indices and bad counts."""
    max_count = int(rng.integers((kv_blocks + 1) // 2, kv_blocks + 1)) + 2 * wild
    if wild:
        indices = rng.integers(0, max(kv_blocks, 1), (*shape, max_count))
    else:
        indices = rng.random((*shape, kv_blocks)).argsort(-1)[..., :max_count]
    counts = np.where(rng.random(shape) < 0.12, 0, rng.integers(min(1, max_count), max_count + 1, shape))
    junk = rng.choice([-1, kv_blocks, kv_blocks + 1, 2**24, 2**25, 2**26, INT32_MIN, INT32_MAX], indices.shape)
    spoiled = (np.arange(max_count) >= counts[..., None]) & (rng.random(indices.shape) < 0.5)
    indices = np.where(spoiled | (rng.random(indices.shape) < 0.2 * wild), junk, indices)
    counts = np.where(
        rng.random(shape) < 0.25 * wild, rng.choice([-1, max_count + 1, INT32_MIN, INT32_MAX], shape), counts
    )
    return cb.BlockMask(indices.astype(np.int32), counts.astype(np.int32), block_size, kv_block_sizes)


def random_case(seed, **fixed):
    """Any choice below can be fixed by its name, as in `random_case(3, dim=64, block_size=128, softcap=None)`.

    Each run of CASE_COUNT seeds deals out every choice's values evenly, so none is missed by chance.
    """
    rng = np.random.default_rng(seed)

    def deal(name, *values):
        order = np.random.default_rng([seed // CASE_COUNT, *name.encode()]).permutation(CASE_COUNT)
        return fixed.pop(name, values[order[seed % CASE_COUNT] % len(values)])

    def lengths(shape, limit):
        usual = np.where(rng.random(shape) < 0.25, limit, rng.integers(limit // 4, limit + 1, shape))
        odd = rng.choice([0, 1, -1, limit + 1, INT32_MIN, INT32_MAX], shape)
        spoiled = (rng.random(shape) < 0.35 * wild) & (np.arange(usual.size).reshape(usual.shape) > 0)
        return np.where(spoiled, odd, usual).astype(np.int32)

    def documents(length):
        starts = np.arange(length)[:, None] >= length * rng.random((batch, 1, 3))
        return np.array([7, -2, INT32_MAX, 7 if wild else 0], np.int32)[starts.sum(-1)]

    # The kernels differ most by these, so every combination occurs in each run of 16 seeds.
    dim = fixed.pop("dim", (128, 64)[seed % 2])
    v_dim = fixed.pop("v_dim", dim)
    block_size = fixed.pop("block_size", (128, 64, 128, 64, None, 64, 128, None)[seed // 2 % 8])
    dtype = deal("dtype", "bfloat16", "float16")
    wild = deal("wild", False, True)
    batch = deal("batch", 1, 2, 3)
    heads, kv_heads = deal("heads", (1, 1), (3, 3), (4, 2), (3, 1), (6, 2), (4, 1))
    causal = deal("causal", False, False, False, True, "top_left", "bottom_right", "bottom_right")
    segments = deal("segments", None, None, None, "one", "pair")
    ragged = [int(length) for length in rng.integers(130, 700, 5)]
    q_len = deal("q_len", *ragged, 5, 65, 384)
    kv_len = deal("kv_len", *ragged[::-1], 50, 257, 512)
    if causal is True or segments == "one":
        q_len = kv_len = max(q_len, kv_len)

    mask_shape = deal("mask_batch", batch, batch, 1), deal("mask_heads", 1, kv_heads, heads)
    padding = deal("padding", None, None, (), (batch,), (1,))
    window = deal("window", *[None] * 8, (200, 70), (127, 128), (17, 0), (None, 33), (300, None), (2**40, 1))
    align = deal("align", "top_left", "bottom_right")
    aligned = {"align": align} if window and not causal else {}
    has_lengths = deal("kv_lengths", False, True, False)

    def draw_rules():
        mask = None
        if block_size is not None:
            q_blocks, kv_blocks = -(-q_len // block_size), -(-kv_len // block_size)
            sizes = None if padding is None else lengths((*padding, kv_blocks), block_size)
            mask = random_mask(rng, (*mask_shape, q_blocks), kv_blocks, block_size, wild, sizes)
        ids = segments and (documents(q_len) if segments == "one" else (documents(q_len), documents(kv_len)))
        kv_lengths = lengths(batch, kv_len) if has_lengths else None
        return mask, {"causal": causal, "window": window, "kv_lengths": kv_lengths, "segment_ids": ids, **aligned}

    def seeing_share(mask, rules):
        return (times_seen(mask, batch, heads, q_len, kv_len) * allowed(batch, q_len, kv_len, **rules)).any(-1).mean()

    # Rules that together hide nearly everything would test little.
    mask, rules = max((draw_rules() for _ in range(6)), key=lambda drawn: min(seeing_share(*drawn), 0.5))
    options = {
        "scale": deal("scale", *[None] * 7, 0.25, 0.03, -0.1, 0.0),
        "softcap": deal("softcap", None, None, None, None, 1.5, 30.0),
        "sinks": rng.normal(2, 3, heads).astype(np.float32) if deal("sinks", False, True, False) else None,
        "layout": deal("layout", "bshd", "bhsd"),
        "deterministic": deal("deterministic", False, False, True),
    }
    d_lse = rng.standard_normal((batch, heads, q_len), np.float32) if deal("d_lse", False, True) else None
    assert not fixed, f"there is no such choice: {fixed}"

    # Keys in unlisted blocks, in padding and past kv_lengths.
    real = times_seen(mask, batch, heads, q_len, kv_len) * allowed(batch, 1, kv_len, kv_lengths=rules["kv_lengths"])
    unseen = ~real.any(2).reshape(batch, kv_heads, -1, kv_len).any(2)[..., None]
    shapes = [(batch, heads, q_len, dim), (batch, kv_heads, kv_len, dim)]
    if options["layout"] == "bshd":
        shapes, unseen = [(b, s, h, d) for b, h, s, d in shapes], unseen.swapaxes(1, 2)
    case = normal_case(f"random_case({seed})", *shapes, mask, dtype, seed, v_dim, **rules, **options)
    return dataclasses.replace(case, d_lse=d_lse, unseen=unseen)


def run(case, backward=True, **keywords):
    """The op's results by name, as NumPy arrays. `keywords`, such as `config`, go to `cb.attention`."""
    static = {**case.options, **keywords}
    sinks = static.pop("sinks", None)
    traced = {name: static.pop(name, None) for name in ("kv_lengths", "segment_ids", "q_offsets", "kv_offsets")}

    def results(primals, mask, traced, d_out, d_lse):
        def attend(q, k, v, sinks, return_lse=d_lse is not None):
            return cb.attention(q, k, v, mask, sinks=sinks, return_lse=return_lse, **traced, **static)

        named = dict(zip(("out", "lse"), attend(*primals, return_lse=True), strict=True))
        if backward:
            gradients = jax.vjp(attend, *primals)[1](d_out if d_lse is None else (d_out, d_lse))
            named |= zip(("dq", "dk", "dv", "d_sinks"), gradients, strict=True)
        return {name: x for name, x in named.items() if x is not None}

    k, v = (np.where(case.unseen, np.array(np.nan, x.dtype), x) for x in (case.k, case.v))
    return jax.device_get(jax.jit(results)((case.q, k, v, sinks), case.mask, traced, case.d_out, case.d_lse))


def faults(case, results):
    """A line for each result that breaks the accuracy rule."""
    exact, plain = case.references
    found = []
    for name, result in results.items():
        got, want = np.asarray(result).astype(np.float64), exact[name]
        dtype = np.float32 if name in ("lse", "d_sinks") else case.q.dtype
        if (result.shape, result.dtype) != (want.shape, dtype):
            found.append(f"{name} is {result.dtype}{list(got.shape)}, not {np.dtype(dtype)}{list(want.shape)}")
            continue
        finite = np.isfinite(want)
        with np.errstate(invalid="ignore"):
            error = np.where(got == want, 0, np.nan_to_num(abs(got - want), nan=np.inf, posinf=np.inf))
            limit = 2 * abs(plain[name] - want)[finite].max(initial=0)
        # The absolute term covers sums in fp32, where plain attention happens to be exact.
        limit += 2e-5 * max(1, abs(want[finite]).max(initial=0))
        if name == "d_sinks":
            # Of so few numbers, plain attention's may be right by luck. So allow for the rounding of `out`.
            limit += ml_dtypes.finfo(case.q.dtype).eps.astype(float) * exact["d_sinks_noise"].max()
        if (wrong := error > limit).any():
            worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
            spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in wrong.nonzero())
            found.append(
                f"{name}{list(worst)} is {got[worst]:.6g}, not {want[worst]:.6g}: off by {error[worst]:.3g}, and the "
                f"limit is {limit:.3g}; {wrong.sum()} of {wrong.size} are wrong, {np.isnan(got).sum()} of them NaN, "
                f"all within [{spans}]"
            )
    return found


def assert_accurate(case, results):
    if found := faults(case, results):
        raise AssertionError("\n  ".join([str(case), *found]))


def check(case, backward=True, **keywords):
    """Runs the case, and raises AssertionError with the worst coordinate of each wrong result."""
    results = run(case, backward, **keywords)
    assert_accurate(case, results)
    return results

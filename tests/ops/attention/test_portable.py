"""The portable backend: its head dims, the cards that it fits, and when it is chosen."""

import jax
import numpy as np
import pytest

import cubind as cb
from tests.ops.attention.cases import check, normal_case, random_case
from tests.ops.attention.plans import plans

DIMS = [(128, 128), (64, 64), (256, 256), (96, 96), (32, 32), (192, 128), (192, 192), (40, 136)]


def small_case(dim=128, v_dim=None, **options):
    return normal_case("small", (1, 200, 2, dim), (1, 150, 1, dim), v_dim=v_dim, **options)


def main_kernels(case):
    named = (pair for plan in plans(case, backend="portable") for pair in plan._core.binaries())
    return {name: binary for name, binary in named if "portable_" in name}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_options_and_dims(seed):
    dim, v_dim = DIMS[(seed + seed // len(DIMS) * 3) % len(DIMS)]
    check(random_case(seed, dim=dim, v_dim=v_dim), backend="portable")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_the_tiles_of_cards_with_less_shared_memory(monkeypatch, dim):
    """A Plan for sm_120 holds the PTX, which any card runs."""
    monkeypatch.setenv("CUBIND_ARCH", "sm_120")
    check(random_case(1, dim=dim, block_size=128, deterministic=False), backend="portable")


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100a", "sm_120"])
def test_every_kernel_fits_the_card(monkeypatch, arch):
    """Planning refuses a launch that needs more shared memory than the card has."""
    monkeypatch.setenv("CUBIND_ARCH", arch)
    for dim in (64, 128, 256):
        for dtype in ("bfloat16", "float16"):
            assert len(main_kernels(small_case(dim, dtype=dtype))) == 2
            assert len(main_kernels(small_case(dim, dtype=dtype, deterministic=True))) == 3


@pytest.mark.parametrize(
    ("arch", "dim"), [("sm_80", 64), ("sm_80", 256), ("sm_89", 128), ("sm_100a", 128), ("sm_120", 128)]
)
def test_the_kernels_compile_and_barely_spill(monkeypatch, arch, dim):
    """The first two cards have cubins. For the others, the PTX is compiled here as their driver would."""
    monkeypatch.setenv("CUBIND_ARCH", arch)
    for name, binary in main_kernels(small_case(dim, deterministic=True)).items():
        assert binary.resources.stack_bytes <= 32, name
    assert "HMMA.16816.F32.BF16" in binary.sass
    assert arch.startswith("sm_8") or f"'{arch}'" in binary.log


@pytest.mark.parametrize(("arch", "dims"), [("sm_80", (128, 128)), ("sm_89", (96, 96)), ("sm_80", (192, 128))])
def test_it_serves_what_tuned_declines(monkeypatch, arch, dims):
    monkeypatch.setenv("CUBIND_ARCH", arch)
    with pytest.raises(cb.FallbackError, match="would fall back to portable:\n  tuned: needs"):
        plans(small_case(*dims))
    monkeypatch.setenv("CUBIND_ON_FALLBACK", "ignore")
    forward, backward = plans(small_case(*dims))
    assert forward.outputs["out"].shape == (1, 200, 2, dims[1])
    assert [spec.shape[-1] for spec in backward.outputs.values()] == [dims[0], *dims]


@pytest.mark.parametrize(
    ("arch", "choices", "reason"),
    [
        ("sm_75", {}, "needs sm_80 or later, found sm_75"),
        ("sm_80", {"dtype": "float32"}, "needs bfloat16 or float16, found float32"),
        ("sm_80", {"dim": 264}, "needs dim to be at most 256, found 264"),
        ("sm_80", {"v_dim": 20}, "needs the dim of v to be a multiple of 8, found 20; pad with zeros"),
    ],
)
def test_what_it_cannot_serve_is_named(monkeypatch, arch, choices, reason):
    monkeypatch.setenv("CUBIND_ARCH", arch)
    with pytest.raises(cb.Unsupported, match=f"portable: {reason}"):
        plans(small_case(**choices))


def test_it_exports_with_symbolic_sizes(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_80")

    def loss(q):
        return cb.attention(q, q, q, causal=True, backend="portable").astype(np.float32).sum()

    q = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, tokens, 4, 96"), "bfloat16")
    assert jax.jit(jax.grad(loss)).trace(q).lower(lowering_platforms=("cuda",)).as_text().count("cubind_plan") >= 2

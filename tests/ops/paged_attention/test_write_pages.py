"""write_pages: its bytes, and that it works in place in each framework."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import cubind as cb
from cubind._adapters import frameworks
from tests.ops.paged_attention.cases import random_write, written
from tests.support.meshes import make_mesh, place


def assert_same_bytes(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.asarray(got).view(np.uint8), want.view(np.uint8))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def to_torch(torch, device, *arrays):
    return [frameworks.adapter_of(torch.zeros(0)).from_host(x, torch.device(device)).clone() for x in arrays]


def to_numpy(tensor):
    return frameworks.adapter_of(tensor).to_host(tensor)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(ml_dtypes.bfloat16, 128), (np.float16, 5), (np.float32, 24)])
def test_jax_writes_into_a_donated_pool(device, dtype, dim, fp8):
    arrays = random_write(dim=dim, dtype=dtype, fp8=fp8)
    pages = jnp.array(arrays[0]).copy().block_until_ready()
    address = pages.unsafe_buffer_pointer()
    result = jax.jit(cb.write_pages, donate_argnums=0)(pages, *arrays[1:])
    assert result.unsafe_buffer_pointer() == address
    assert_same_bytes(result, written(*arrays))


def test_jax_keeps_a_pool_that_is_not_donated(device):
    arrays = random_write()
    pages = jnp.array(arrays[0])
    assert_same_bytes(cb.write_pages(pages, *arrays[1:]), written(*arrays))
    assert_same_bytes(pages, arrays[0])


@pytest.mark.parametrize("devices", [1, 4])
def test_the_program_has_no_copy_of_the_pool(devices):
    _, *rest = random_write(kv_heads=4, dtype=np.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), ("model",))
    pages = place(mesh, np.zeros((4096, 5, 4, 16), np.float32), None, None, "model")
    program = jax.jit(cb.write_pages, donate_argnums=0).lower(pages, *rest).compile()
    assert program.memory_analysis().alias_size_in_bytes == pages.nbytes // devices
    assert program.memory_analysis().temp_size_in_bytes < pages.nbytes // 100
    assert " copy(" not in program.as_text()


def test_shards_get_the_same_bytes():
    arrays = random_write(kv_heads=4, fp8=True)
    pages = place(make_mesh("auto", data=2, model=4), arrays[0], None, None, "model")
    assert_same_bytes(jax.jit(cb.write_pages)(pages, *arrays[1:]), written(*arrays))


def test_vmap_writes_each_pool(device):
    entries = [random_write(fp8=True, seed=seed) for seed in range(3)]
    result = jax.vmap(cb.write_pages)(*map(jnp.stack, zip(*entries, strict=True)))
    assert_same_bytes(result, np.stack([written(*arrays) for arrays in entries]))


def test_numpy_is_written_in_place_and_nan_stays_nan():
    pages, new, slots, _ = random_write(fp8=True)
    new[:, 0, :3] = np.nan, np.inf, -np.inf
    expected = written(pages, new, slots)
    assert cb.write_pages(pages, new, slots.astype(np.int64)) is pages
    assert_same_bytes(pages, expected)


@pytest.mark.parametrize("way", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_pytorch_writes_in_place_to_half_of_a_pool(torch, device, way):
    def write(pool, new, *rest):
        return cb.write_pages(pool[:, 1], new.transpose(0, 1), *rest).float().sum()

    function = write if way == "eager" else torch.compile(write, backend=way, fullgraph=True)
    for seed in range(3):
        pages, new, *rest = arrays = random_write(fp8=True, seed=seed)
        pool, *tensors = to_torch(torch, device, np.stack([pages] * 2, 1), new.swapaxes(0, 1).copy(), *rest)
        version = pool._version
        total = function(pool, *tensors)
        assert_same_bytes(to_numpy(pool), np.stack([pages, written(*arrays)], 1))
        assert total.item() == pytest.approx(written(*arrays).astype(np.float32).sum(), abs=0.1)
        assert pool._version > version


def test_the_kernel_follows_the_strides_of_views(torch):
    pages, new, *rest = arrays = random_write(fp8=True)
    pool, new, *tensors = to_torch(torch, "cpu", np.stack([pages] * 2, 2), np.stack([new] * 2, 1), *rest)
    with cb.emulate("sm_90a"):
        cb.write_pages(pool[:, :, 1], new[:, 1], *tensors)
    assert_same_bytes(to_numpy(pool), np.stack([pages, written(*arrays)], 2))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_pytorch_allocates_no_second_pool(torch, compiled):
    _, *rest = to_torch(torch, "cuda", *random_write())
    pool = torch.zeros(2, 1 << 16, 5, 2, 16, dtype=torch.bfloat16, device="cuda")

    def write(pool, new, slots):
        return cb.write_pages(pool[1], new, slots)[:7].clone()

    function = torch.compile(write, fullgraph=True) if compiled else write
    function(pool, *rest)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert function(pool, *rest).any()
    assert torch.cuda.max_memory_allocated() - before < pool.nbytes // 100


def test_pytorch_gets_its_tensor_back_with_no_tokens_too(torch, device):
    pages, new, slots = to_torch(torch, device, *random_write())
    for tokens in (0, 4, 4):
        assert cb.write_pages(pages, new[:tokens], slots[:tokens]) is pages


def test_a_tensor_that_cannot_be_written_in_place_is_refused(torch, device):
    pages, new, slots = to_torch(torch, device, *random_write())
    with pytest.raises(cb.InvalidArgument, match="axis 0 is expanded; pass a clone"):
        cb.write_pages(pages[:1].expand(pages.shape), new, slots)
    with pytest.raises(cb.InvalidArgument, match="must have a dense last axis"):
        cb.write_pages(pages[..., ::2], new[..., ::2], slots)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pages, new, slots: (pages, new.astype(np.float32), slots), "new is float32, but pages is bfloat16"),
        (lambda pages, new, slots: (pages, new, slots, np.ones(2, np.float32)), "scales is for pages of float8_e4m3fn"),
        (lambda pages, new, slots: (pages, new, slots[1:]), "new has tokens=26 but slots has tokens=25"),
        (lambda pages, new, slots: (pages[::2], new, slots), "must be writable and C-contiguous"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(cb.InvalidArgument, match=f"^write_pages.*{message}"):
        cb.write_pages(*change(*random_write()))

"""The contestants do the work that they are credited with."""

import fcntl
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubind as cb
from cubind import _core
from cubind._bench import jax_replay
from cubind._bench.case import Options
from cubind._bench.copies import copy_kernel
from cubind._bench.jobs import Job, in_fresh_processes
from cubind._bench.peers import xla_mxfp8
from cubind._bench.suites import attention, launch, matmul, mxfp8
from cubind._bench.top_k import TopK
from cubind._tools.timer import PAST_L2_BYTES, sets_to_rotate
from cubind._tools.tune import gpu_lock


def as_bytes(array):
    return np.asarray(array).view(np.uint8)


@pytest.fixture
def compiled(monkeypatch):
    """Makes a replay give its program and that program's argument."""
    monkeypatch.setattr(jax_replay, "program_replay", lambda program, sets, calls: (program, sets))


def test_xla_keeps_every_call_and_adds_no_copy(device, compiled):
    x = jax_replay.random_array(0, (64, 128))
    program, _ = jax_replay.jax_replay(lambda x: cb.mxfp8.quantize(x, "both"), [(x,)] * 3)
    assert program.as_text().count("custom_call_target=") == 3
    assert not re.search(r" (copy|fusion)\(", program.as_text())


def test_the_backward_pass_is_timed_alone(device, compiled):
    program, _ = attention._in_cubind(attention.Problem(2, 256, 64, True, TopK(2, 256, 128, 0.5)), None)
    assert program.as_text().count("custom_call_target=") == 2  # One for each set of inputs.


@pytest.mark.parametrize("copy", [jnp.copy, copy_kernel])
def test_a_copy_is_real(device, compiled, copy):
    x = jax_replay.random_array(0, (63, 72))
    program, sets = jax_replay.jax_replay(copy, [(x,)])
    (out,) = program(sets)
    assert out.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
    np.testing.assert_array_equal(as_bytes(out), as_bytes(x))


@pytest.mark.parametrize("direction", ["rowwise", "colwise"])
def test_the_xla_casts_give_our_bytes(device, direction):
    x, (block,) = jax_replay.random_array(0, (64, 128)), mxfp8.BLOCKS[direction]
    q = cb.mxfp8.quantize(x, direction)
    data, codes = jax.jit(lambda x: xla_mxfp8.quantize(x, block))(x)
    np.testing.assert_array_equal(as_bytes(data), as_bytes(q.data))
    np.testing.assert_array_equal(codes, as_bytes(q.scales))
    widened = jax.jit(lambda *parts: xla_mxfp8.dequantize(*parts, block))(data, codes)
    np.testing.assert_array_equal(as_bytes(widened), as_bytes(cb.mxfp8.dequantize(q, jnp.bfloat16)))
    assert mxfp8.least_bytes(x.shape, direction) == x.nbytes + q.data.nbytes + q.scales.nbytes


def test_the_peers_give_our_product(device):
    torch = pytest.importorskip("torch")
    from cubind._bench.peers import torch_mxfp8
    from cubind._bench.torch_replay import to_torch

    x, w = (jax_replay.random_array(seed, (128, 128)) for seed in range(2))
    a, b, b_columns = cb.mxfp8.quantize(x), cb.mxfp8.quantize(w), cb.mxfp8.quantize(w.T, "colwise")
    ours = np.asarray(cb.mxfp8.matmul(a, b), np.float32)
    wide_a, wide_b = (torch_mxfp8.dequantize(*(to_torch(x.view("uint8")) for x in (q.data, q.scales))) for q in (a, b))
    products = [jax.jit(matmul.dequantized_product)(a, b_columns), (wide_a @ wide_b.T).to("cpu", torch.float32)]
    for theirs in products:
        np.testing.assert_allclose(np.asarray(theirs, np.float32), ours, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("who", ["cubind", "XLA", "Pallas"])
def test_the_tiny_kernels_agree(device, who):
    x = np.arange(1024, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(launch.step_of(who))(x), x + 1)


def test_the_pallas_kernel_lowers_for_a_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        step = launch.step_of("Pallas")
    assert "mosaic_gpu" in jax.jit(step).trace(np.ones(1024, np.float32)).lower(lowering_platforms=("cuda",)).as_text()


def test_the_compile_job_leaves_nothing_to_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(tmp_path))
    problem = attention.Problem(2, 1024, 64, False, TopK(2, 1024, 128, 0.125))
    worker = attention._compile_job(problem, Options()).start()
    worker.wait()
    worker.close()
    before = _core.cache_stats()["compilations"]
    traced = jax.jit(problem.attend(None)).trace(*problem.inputs()[0][:3], attention.block_mask(problem.pattern))
    traced.lower(lowering_platforms=("cuda",))
    assert any(tmp_path.rglob("*.bin"))
    assert _core.cache_stats()["compilations"] == before


def test_flops_count_visible_pairs():
    pattern = TopK(3, 512, 64, 0.25)
    assert attention.Problem(3, 512, 128, False, pattern).flops == 4 * 128 * pattern.token_mask().sum()
    assert attention.Problem(1, 9, 64, True, causal=True).flops == 10 * 64 * np.tri(9).sum()


def test_inputs_rotate_past_l2():
    for set_bytes in (1 << 24, 100_000_000, 1 << 31):
        assert sets_to_rotate(set_bytes) * set_bytes >= PAST_L2_BYTES


def test_the_torch_casts_give_our_bytes(device):
    torch = pytest.importorskip("torch")
    from cubind._bench.peers import torch_mxfp8
    from cubind._bench.torch_replay import to_torch

    x = jax_replay.random_array(0, (64, 128))
    theirs = torch_mxfp8.quantize(to_torch(x), mxfp8.BLOCKS["both"])
    ours = list(cb.mxfp8.quantize(x, "both"))
    for (data, codes), q in zip(theirs, ours, strict=True):
        np.testing.assert_array_equal(data.view(torch.uint8).cpu(), as_bytes(q.data))
        np.testing.assert_array_equal(codes.cpu(), as_bytes(q.scales))


@pytest.mark.parametrize("backward", [False, True])
def test_a_torch_pass_replays(device, backward):
    torch = pytest.importorskip("torch")
    from cubind._bench.peers import torch_attention

    sets = [[torch.randn(1, 2, 128, 64, dtype=torch.bfloat16, device=device) for _ in range(4)] for _ in range(2)]
    replay = torch_attention.one_pass(torch.nn.functional.scaled_dot_product_attention, sets, backward)
    for _ in range(2):
        results = replay.start()
    replay.wait()
    assert (replay.calls, replay.note) == (2, "")
    assert device == "cuda" or [len(result) for result in results] == [3 if backward else 1] * 2


def test_flex_gets_our_mask():
    torch = pytest.importorskip("torch")
    from cubind._bench.peers import torch_attention

    pattern = TopK(2, 512, 64, 0.25)
    mask = torch_attention.flex_mask(pattern, torch.device("cpu"))
    assert not mask.kv_num_blocks.any()
    np.testing.assert_array_equal(mask.full_kv_num_blocks, pattern.counts())
    np.testing.assert_array_equal(mask.full_kv_indices[..., : pattern.kept], pattern.indices())


@pytest.mark.parametrize(("shared_cache", "expected"), [(False, "cold cold "), (True, "cold warm ")])
def test_fresh_processes_find_the_cache_as_promised(tmp_path, monkeypatch, shared_cache, expected):
    (tmp_path / "probe.py").write_text(
        "import os\n"
        "def prepare(log):\n"
        "    def timed():\n"
        "        print('noise')\n"
        "        cache = os.environ['CUBIND_CACHE_DIR']\n"
        "        with open(log, 'a') as file:\n"
        "            file.write('warm ' if os.path.exists(cache) else 'cold ')\n"
        "        os.makedirs(cache, exist_ok=True)\n"
        "    return timed\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    replay = in_fresh_processes(Job("probe", "prepare", (str(tmp_path / "log"),)), 1, shared_cache)
    replay.start()
    replay.start()
    replay.close()
    assert (tmp_path / "log").read_text() == expected


@pytest.mark.parametrize(
    ("job", "reason"), [(Job("math", "sqrt", (-1,)), "ValueError"), (Job("sys", "exit", ("gone",)), "status 1: gone")]
)
def test_a_worker_that_fails_gives_its_reason_each_time(job, reason):
    worker = job.start()
    for _ in range(2):
        with pytest.raises(cb.Error, match=reason):
            worker.wait()
    worker.close()


def test_the_lock_nests_and_keeps_others_out():
    with gpu_lock.shared_with_workers(), open(os.environ[gpu_lock._VARIABLE]) as other:
        with gpu_lock.held():
            with gpu_lock.held():
                pass
            with pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_an_inherited_lock_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv(gpu_lock._VARIABLE, str(tmp_path / "lock"))
    with gpu_lock.shared_with_workers():
        assert os.environ[gpu_lock._VARIABLE] == str(tmp_path / "lock")
    assert os.environ[gpu_lock._VARIABLE] == str(tmp_path / "lock")

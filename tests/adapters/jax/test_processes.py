"""Programs that outlive their process, or span several: export, JAX's persistent cache and jax.distributed."""

import jax
import numpy as np
import pytest

import cubind as cb
from tests.promises.golden_programs import export, symbolic, users_program
from tests.support.hosts import run_on_two_hosts
from tests.support.stand_in_driver import run_python
from tests.support.transform_ops import (
    assert_same,
    module,
    plain_shifted,
    plain_weighted,
    weighted,
    whole_numbers,
    with_gradients,
)


def attention_and_users_ops(w, x, q):
    q = q.astype("bfloat16")
    return *users_program(w, x), cb.attention(q, q, q, causal=True).astype("float32")


def test_an_exported_program_needs_only_the_import(device, tmp_path):
    exported = export(attention_and_users_ops, *symbolic("n", "rows, n", "batch, length, 2, 64"))
    (tmp_path / "program").write_bytes(exported.serialize())
    cases = [whole_numbers((5,), (3, 5), (1, 7, 2, 64)), whole_numbers((33,), (700, 33), (3, 130, 2, 64))]
    for at, inputs in enumerate(cases):
        np.savez(tmp_path / f"inputs{at}.npz", *inputs)
    program = f"""
        import os, pathlib
        import cubind, jax, numpy as np

        os.chdir({str(tmp_path)!r})
        program = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes()))
        for at in range(2):
            np.savez(f"results{{at}}.npz", *program.call(*np.load(f"inputs{{at}}.npz").values()))
        try:
            cubind.Module("__global__ void k() {{}}")["k"].compile("sm_90a")
        except cubind.Unsupported as error:
            print(error)
    """
    output = run_python(program, CUBIND_NVRTC_PATH=tmp_path / "absent", CUBIND_CACHE_DIR=tmp_path / "cold")
    assert "NVRTC 13 is not available" in output
    for at, (w, x, q) in enumerate(cases):
        *users, out = np.load(tmp_path / f"results{at}.npz").values()
        assert_same(tuple(users), plain_shifted(x * w))
        np.testing.assert_allclose(out, attention_and_users_ops(w, x, q)[-1], atol=0.04)


def test_an_exported_gradient_and_vmap_over_a_symbolic_size(device):
    exported = export(jax.vmap(weighted, (None, 1)), *symbolic("n", "rows, entries, n"))
    program = jax.export.deserialize(exported.serialize(vjp_order=1))
    inputs = whole_numbers((5,), (2, 3, 5))
    assert_same(with_gradients(program.call)(*inputs), with_gradients(jax.vmap(plain_weighted, (None, 1)))(*inputs))


@pytest.mark.parametrize("block_size", [64, np.int64(64)])
def test_a_saved_program_takes_a_mask_and_gives_mxfp8(block_size):
    def function(q, mask):
        return cb.mxfp8.quantize(cb.attention(q, q, q, mask), "both", scale_layout="padded")

    inputs = *whole_numbers((1, 130, 2, 64)), cb.BlockMask.sliding_window(130, (9, 0), block_size)
    results, expected = jax.export.deserialize(export(function, *inputs).serialize()).call(*inputs), function(*inputs)
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(cb.mxfp8.dequantize(result), cb.mxfp8.dequantize(wanted))


@pytest.mark.gpu
def test_a_guard_of_an_exported_program_is_checked_at_launch():
    @cb.op(outputs=lambda x: x)
    def picky(plan, x, out):
        plan.require(x.size % 4 == 0, "the size must be a multiple of 4")
        plan.launch(module["flip"], grid=1, block=256, args=(x, out, x.size))

    program = export(picky, *symbolic("n"))
    with pytest.raises(Exception, match="picky: the size must be a multiple of 4"):
        jax.block_until_ready(program.call(np.ones(6, np.float32)))
    assert_same(program.call(np.arange(8, dtype=np.float32)), np.arange(8, dtype=np.float32)[::-1])


def test_the_persistent_cache_serves_a_second_process(device, tmp_path):
    program = """
        import collections
        import jax, numpy as np
        import cubind as cb
        from tests.support.meshes import make_mesh, place
        from tests.support.transform_ops import weighted, whole_numbers

        events = collections.Counter()
        jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
        w, x = whole_numbers((64,), (8, 64))
        x = place(make_mesh("auto", rows=jax.device_count()), x, "rows")
        y = jax.jit(lambda w, x: cb.mxfp8.dequantize(cb.mxfp8.quantize(weighted(w, x))))(w, x)
        assert (np.asarray(y) == np.asarray(x) * w).all()
        print(events["cache_hits"], events["cache_misses"])
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    cache["JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY"] = 1  # As the manual says for casts on automatic axes.
    first, second = (tuple(map(int, run_python(program, **cache).split())) for _ in range(2))
    assert first[0] == 0 < first[1]
    assert second == first[::-1]


def test_two_processes_share_out_batch_and_heads_and_form_a_ring():
    program = """
        import jax, numpy as np
        from jax.experimental import multihost_utils
        import cubind as cb
        from tests.ops.attention.cases import assert_accurate, normal_case, random_mask
        from tests.support.meshes import make_mesh, run
        from tests.ops.attention.ring_cases import on_ring
        from tests.support.transform_ops import plain_weighted, weighted, whole_numbers, with_gradients

        w, q, k = whole_numbers((8,), (4, 9, 4, 8), (4, 9, 2, 8))
        mesh = make_mesh("auto", data=2, model=2)

        def spread(x, *spec):
            return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P(*spec)), lambda at: x[at])

        def layer(weigh):
            return with_gradients(lambda w, q, k: cb.attention(weigh(w, q), k, k, causal=True, scale=0.01))

        spec = ("data", None, "model")
        results, communication = run(layer(weighted), spread(w), spread(q, *spec), spread(k, *spec))
        assert communication == {"all-reduce"}, communication
        expected = jax.jit(layer(plain_weighted))(w, q, k)
        for result, whole in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
            assert not result.is_fully_addressable
            for shard in result.addressable_shards:
                np.testing.assert_allclose(shard.data, np.asarray(whole)[shard.index], rtol=1e-4, atol=1e-4)

        mask = random_mask(np.random.default_rng(0), (1, 2, 4), 4, 64)
        case = normal_case("ring", (1, 256, 2, 16), (1, 256, 1, 16), mask, causal=True)
        function, inputs = on_ring(case, make_mesh("auto", ring=4))
        results = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(inputs)
        assert not results["dk"].is_fully_addressable
        assert_accurate(case, multihost_utils.process_allgather(results, tiled=True))
    """
    run_on_two_hosts(program, devices=2)

"""Plans that call a file's own host function."""

import gc
import re
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import cubind as cb
from tests.promises.golden_programs import export, symbolic
from tests.sources.cuda.program import ALLOCATES, FAILURES, FILE, WAITS, by_launcher
from tests.support.stand_in_driver import run_python
from tests.support.user_kernels import lower_for_gpu

X = np.arange(300, dtype=np.float32)


def calling(module, name, args):
    return cb.op(outputs=lambda x: x)(lambda plan, x, out: plan.call(module[name], args=args(x, out)))


@pytest.fixture
def on_a_mock(tmp_path):
    """The options that link it in place of CUDA's runtime."""
    mock = Path(__file__).with_name("mock_runtime.cpp")
    subprocess.run(["g++", "-fPIC", "-c", mock, "-o", tmp_path / "mock.o"], check=True)
    return ["--cudart=none", "--cudadevrt=none", f"-Xlinker={tmp_path}/mock.o"]


def uploading(**settings):
    module = cb.Module(
        """
        __constant__ float constant;
        __global__ void add(const float* x, float* out, int n, double2 unused) {
          if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x] + constant;
        }
        void run(const float* x, float* out, int n, float value) {
          static float variable;
          variable = value;
          cudaMemcpyToSymbolAsync(constant, &variable, sizeof(float));
          variable = -1;
          add<<<1, n>>>(x, out, n, {});
        }""",
        **settings,
    )
    return lambda value: calling(module, "run", lambda x, out: (x, out, x.size, value))


@pytest.mark.stand_in
def test_a_graph_keeps_what_is_copied_from_the_host(on_a_mock, capfd, for_hopper):
    op = uploading(options=on_a_mock)
    for value in (2.0, 3.0):
        op(value).plan(X).run(cb.DeviceArray.from_numpy(X), stream=77)
    assert "copy of 3, after one that would now give 2" in capfd.readouterr().out


@pytest.mark.gpu
def test_a_copy_from_the_host_in_a_graph():
    op = uploading()
    first, second = op(2.0), op(3.0)
    function = jax.jit(lambda x: second(2 * first(x + 1)))
    for step in range(3):
        np.testing.assert_array_equal(function(X + step), 2 * (X + step + 3) + 3)


@pytest.mark.stand_in
def test_what_reaches_cudas_runtime(on_a_mock, tmp_path, capfd, for_hopper):
    op = by_launcher(options=on_a_mock)
    x = cb.DeviceArray.from_numpy(X)

    op.plan(X).save(tmp_path / "saved.plan")
    cb.Plan.load(tmp_path / "saved.plan").run(x, stream=55)
    assert capfd.readouterr().out.splitlines() == [
        "memset of 1200 bytes on 55",
        *["3 blocks on 55: 300, 1.5, 2"] * 2,
    ]
    assert "cute_dsl" not in Path("/proc/self/maps").read_text()

    for habit, message in FAILURES.items():
        with pytest.raises(cb.Error, match=message):
            op.plan(X, habit=habit).run(x, stream=55)
    for habit, call in [(WAITS, "cudaDeviceSynchronize"), (ALLOCATES, "cudaMalloc")]:
        op.plan(X, habit=habit).run(x, stream=55)
        with pytest.raises(cb.Error, match=f"{call}, which a CUDA graph cannot hold"):
            op.plan(X, habit=habit).run(x, stream=77)

    (tmp_path / "mock.o").write_bytes(b"no longer an object")
    with pytest.raises(cb.CompileError, match=r"mock\.o"):
        op.plan(X[:5])


def test_arguments_are_checked_against_the_declaration(for_hopper):
    assert "call    run(stream, x, out, 300, {3, 4}, 0.5, 0)" in str(by_launcher().plan(X))
    for args, message in [
        (lambda x, out: (x, None, out, 1, (1, 1), 1, 0), "takes 6 arguments.*a stream is passed for you"),
        (lambda x, out: (out, x, 1, (1, 1), 1, 0), "check the order"),
        (lambda x, out: (cb.Pointer(x, dtype="int32"), out, 1, (1, 1), 1, 0), "x is int32, not float32"),
        (lambda x, out: (x, out, 2**31, (1, 1), 1, 0), "does not fit int32"),
    ]:
        with pytest.raises(cb.InvalidArgument, match=message):
            calling(cb.Module.from_file(FILE), "run", args).plan(X)


def test_one_that_may_wait_stays_out_of_xlas_graphs(for_hopper):
    assert "@cubind_unrecorded_plan_v1(" in lower_for_gpu(by_launcher())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void run(float*) {}\nvoid run(int*) {}", '"run" must name one host function'),
        ("void elsewhere();\nvoid run(float*) { elsewhere(); }", "(?s)elsewhere.*name its library"),
        ("__global__ void run(float*) {}", "run is a kernel; pass it to plan.launch"),
        (
            'extern "C" [[gnu::weak]] int cublasCreate_v2(void*);\nvoid run(float* x) { cublasCreate_v2(x); }',
            "calls cublasCreate_v2 but never cublasSetStream",
        ),
    ],
    ids=["overloaded", "not linked", "kernel", "default stream"],
)
def test_what_cannot_be_called_is_refused(source, message, for_hopper):
    with pytest.raises(cb.CompileError, match=message):
        calling(cb.Module(source), "run", lambda x, out: (out,)).plan(X)


@pytest.mark.gpu
def test_under_jit_and_vmap_in_a_graph(tmp_path):
    op, rows = by_launcher(defines={"NEVER_WAITS": 1}), X.reshape(3, 100)
    compiled = jax.jit(jax.vmap(lambda x: op(op(x)))).lower(rows).compile({"xla_dump_to": str(tmp_path)})
    kept = []
    for step in range(4):
        gc.collect()
        kept.append(compiled(rows + step))
        np.testing.assert_array_equal(kept[-1], 9 * (rows + step) + 16)
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
    assert re.search("CommandBuffer|command_buffer", thunks)


@pytest.mark.gpu
@pytest.mark.parametrize("habit", [WAITS, ALLOCATES])
def test_one_that_waits_runs_under_jit(habit):
    op = by_launcher()
    np.testing.assert_array_equal(jax.jit(lambda x: op(x + 1, habit=habit) + 1)(X), 3 * X + 8)


@pytest.mark.gpu
def test_exported_with_a_symbolic_size():
    op = by_launcher()
    loaded = jax.export.deserialize(export(lambda x: op(x), *symbolic("n")).serialize())
    for n in (1, 300):
        np.testing.assert_array_equal(loaded.call(X[:n]), 3 * X[:n] + 4)


@pytest.mark.gpu
def test_a_saved_plan_whose_first_call_is_in_a_global_capture(tmp_path):
    by_launcher().plan(X).save(tmp_path / "saved.plan")
    run_python(f"""
        import torch, cubind as cb
        plan = cb.Plan.load({str(tmp_path / "saved.plan")!r})
        x, out, graph = torch.zeros(300, device="cuda"), torch.zeros(300, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            plan.run(x, out=out, stream=torch.cuda.current_stream())
        for value in (1, 2):
            x.fill_(value)
            graph.replay()
            assert (out == 3 * value + 4).all()
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("habit", FAILURES)
def test_a_failure_is_reported_and_the_next_call_works(habit):
    op, x = by_launcher(), cb.DeviceArray.from_numpy(X)
    with pytest.raises(cb.Error, match=FAILURES[habit]):
        op.plan(X, habit=habit).run(x)
    for tolerated in (WAITS, ALLOCATES):
        np.testing.assert_array_equal(op.plan(X, habit=tolerated).run(x).numpy(), 3 * X + 4)

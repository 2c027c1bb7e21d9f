"""One suite, run two ways: on the CPU by default, and on the card with --gpu, which fails without one."""

import fcntl
import functools
import gc
import os
import subprocess
import sys
import tempfile

import pytest

from tests.support.stand_in_driver import environment_of_child


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPU, and fail if there is none")
    parser.addoption("--long", action="store_true", help="with no GPU, also run the tests that are marked long")
    parser.addoption("--alone", action="store_true", help="this process was started for one test")
    parser.addoption("--mock-gpus", action="store_true", help="JAX sees eight GPUs, of which one is real")
    parser.addoption("--no-skips", action="store_true", help="a skip fails, unless the test is marked may_skip")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("CUBIND_") and not name.startswith("CUBIND_TEST_")]:
        del os.environ[name]
    cache = tempfile.TemporaryDirectory(prefix="cubind-tests-")
    config.add_cleanup(cache.cleanup)
    # Parallel workers inherit it, and so compile a kernel only once.
    os.environ["CUBIND_CACHE_DIR"] = os.environ.setdefault("CUBIND_TEST_CACHE_DIR", cache.name)
    if cutlass := os.environ.get("CUBIND_TEST_CUTLASS_PATH"):
        os.environ["CUBIND_CUTLASS_PATH"] = os.path.abspath(cutlass)
    os.environ["CUBIND_ON_FALLBACK"] = "error"
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if config.getoption("gpu") else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Otherwise NumPy, PyTorch and Inductor start a thread or a process on every core, in each parallel worker.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # By default XLA records a graph only from five calls up.
    os.environ["XLA_FLAGS"] = "--xla_gpu_graph_min_graph_size=1 --xla_force_host_platform_device_count=8"
    # The tests' programs take longer to compile than to run.
    if config.getoption("gpu"):
        os.environ["XLA_FLAGS"] += " --xla_gpu_autotune_level=0"
    else:
        os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0"
        gc.set_threshold(50_000)  # Imports and traces make millions of objects that stay.
    if config.getoption("mock_gpus"):
        # XLA's autotuner would wait for the results of the mocked hosts.
        os.environ["XLA_FLAGS"] += " --xla_gpu_shard_autotuning=false"
        import jax

        jax.config.update("jax_mock_gpu_topology", "1x8x1")  # One slice of eight hosts, with one GPU each.
    if os.environ.get("CUBIND_TEST_SAVED_DIR"):
        from tests.support.saved import serve_launchers

        serve_launchers()
    if config.getoption("gpu"):
        from cubind import _core

        if reason := _core.why_no_gpu():
            raise pytest.UsageError(f"--gpu needs a GPU: {reason}")


def pytest_collection_modifyitems(config, items):
    """--gpu runs the tests that are marked `gpu` or use the `device` fixture. Without it, the marked ones stay out."""

    def wanted(item):
        marked = item.get_closest_marker("gpu") is not None
        if config.getoption("gpu"):
            return marked or "device" in item.fixturenames
        return not marked and (config.getoption("long") or item.get_closest_marker("long") is None)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = [item for item in items if wanted(item)]


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage would walk all of JAX and PyTorch.


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test in a new process if one of its markers needs that. pyproject.toml describes them."""
    config, markers = pyfuncitem.config, {marker.name for marker in pyfuncitem.iter_markers()}
    on_gpu = config.getoption("gpu")
    if config.getoption("alone"):
        if "huge" in markers:  # JAX never gives memory back, so the next one waits until this process ends.
            fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX)
        return None
    if markers.isdisjoint({"own_process", "stand_in", *(("huge", "sharded") if on_gpu else ())}):
        return None
    command = [sys.executable, "-m", "pytest", "-qrs", "-p", "no:cacheprovider", pyfuncitem.nodeid, "--alone"]
    if on_gpu:
        command += ["--gpu", "--mock-gpus"] if "sharded" in markers else ["--gpu"]
    environment = environment_of_child(stand_in="stand_in" in markers and not on_gpu, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    result = subprocess.run(
        command,
        cwd=config.rootpath,
        env=environment,
        capture_output=True,
        text=True,
        timeout=None if "huge" in markers else 300,
    )
    if result.returncode != 0:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
    if "1 passed" not in result.stdout:
        pytest.skip(result.stdout)
    return True


def fail_if_skipped(report, node):
    if report.skipped and node.config.getoption("no_skips") and not node.get_closest_marker("may_skip"):
        report.outcome, report.longrepr = "failed", f"--no-skips forbids this. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector)


@pytest.fixture
def device(request):
    """ "cuda" or "cpu": where JAX puts arrays in this run. A test that uses it belongs to both suites."""
    return "cuda" if request.config.getoption("gpu") else "cpu"


@pytest.fixture
def capture():
    """`torch.cuda.graph`, for this process: a thread of XLA's queries its streams, which ruins a global capture."""
    return functools.partial(pytest.importorskip("torch").cuda.graph, capture_error_mode="thread_local")


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """An empty cache folder, and nothing in memory."""
    from cubind import _core

    folder = tmp_path / "cache"
    monkeypatch.setenv("CUBIND_CACHE_DIR", str(folder))
    _core.clear_memory_cache()
    return folder


@pytest.fixture
def for_hopper(monkeypatch):
    monkeypatch.setenv("CUBIND_ARCH", "sm_90a")

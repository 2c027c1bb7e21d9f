"""Rounds of mixed work in one process, on the card or on the stand-in, where JAX and PyTorch stay on the CPU.

A round has three parts. First each lane runs every job, all at once, while garbage is collected. Then two graphs are
captured, for the next round to replay, while other threads launch. Last the results in DeviceArrays are checked:
copying one waits for the whole GPU, which CUDA forbids during any capture, XLA's included.
"""

import collections
import contextlib
import ctypes
import faulthandler
import functools
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import torch

import cubind as cb
from cubind._adapters import frameworks
from cubind._base.arrays import arrays_in
from cubind._op.entry import plan_of
from tests.runtime.stream_capture import check, load_driver, made_by
from tests.slow.soak_gauges import MIB, device_gauge, growths, open_files, resident_mib
from tests.slow.soak_jobs import assert_close, attention_jobs, basic_jobs, layer_jobs, remade
from tests.support.stand_in_driver import take_work

driver, is_stand_in = load_driver()
THREAD_LOCAL = 1
"""The mode of capture. In global mode, the frameworks' own threads could break one."""
ALLOWED = {"resident MiB": 32, "open files": 0, "device MiB": 16, "JAX's MiB": 4, "PyTorch's MiB": 4}


@contextlib.contextmanager
def in_context():
    """Only around the test's own calls of the driver, so that cubind meets threads that have no context."""
    check(driver.cuCtxPushCurrent_v2(made_by(driver.cuDevicePrimaryCtxRetain, 0)))
    try:
        yield
    finally:
        check(driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))


class Direct:
    """Plans on a stream of its own, into new arrays."""

    def __init__(self, jobs):
        self.jobs, self.unchecked = jobs, []
        self.plans = [plan_of(job.function, *job.inputs[0]) for job in jobs]
        self.inputs = [[[*map(cb.DeviceArray.from_numpy, inputs)] for inputs in job.inputs] for job in jobs]
        with in_context():
            self.stream = made_by(driver.cuStreamCreate, 1)

    def queue(self, variant):
        queued = []
        for job, kept, inputs in zip(self.jobs, self.plans, self.inputs, strict=True):
            plan = plan_of(remade, *job.inputs[0]) if job.function is remade else kept
            queued.append((job, variant, plan.run(*inputs[variant], stream=self.stream.value)))
        return queued

    def run(self, number):
        self.unchecked += self.queue(number % 2)

    def check(self):
        for job, variant, outputs in self.unchecked:
            results = [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]
            if not is_stand_in:
                job.check(f"in {type(self).__name__}", variant, results)
        self.unchecked.clear()


class DirectGraph(Direct):
    """The Plans, with their scratch and the allocation of their outputs, in a capture."""

    graph = None

    def capture(self, number):
        self.graph = ctypes.c_void_p()
        with in_context():
            check(driver.cuStreamBeginCapture_v2(self.stream, THREAD_LOCAL))
            self.recorded = self.queue(number % 2)
            gc.collect()
            check(driver.cuStreamEndCapture(self.stream, ctypes.byref(self.graph)))

    def run(self, number):
        if self.graph is None or is_stand_in:
            return
        with in_context():
            executable = made_by(driver.cuGraphInstantiateWithFlags, self.graph, ctypes.c_ulonglong(0))
            for _ in range(2):
                check(driver.cuGraphLaunch(executable, self.stream))
            check(driver.cuStreamSynchronize(self.stream))
            check(driver.cuGraphExecDestroy(executable))
            check(driver.cuGraphDestroy(self.graph))
        self.unchecked = self.recorded


class Framework:
    """Eager calls and gradients, on arrays like `model`."""

    def __init__(self, jobs, gradients, model):
        self.jobs, self.gradients = jobs, gradients
        self.inputs = [[[frameworks.like(x, model) for x in inputs] for inputs in job.inputs] for job in jobs]

    def function_of(self, job, number):
        return job.function

    def run(self, number):
        where, variant = f"in {type(self).__name__}", number % 2
        for job, inputs in zip(self.jobs, self.inputs, strict=True):
            job.check(where, variant, self.function_of(job, number)(*inputs[variant]))
            if job.has_gradient:
                expected = self.gradients[job.name][variant]
                got = gradients_of(job, inputs[variant])
                assert_close(f"the gradient of {job.name} {where}", got, expected, job.tolerance + 1e-4)


class Jax(Framework):
    """Under jit, which XLA records and replays, and in every other pair of rounds eagerly."""

    def __init__(self, jobs, gradients):
        super().__init__(jobs, gradients, jax.numpy.zeros(()))
        self.jitted = {job.name: jax.jit(job.function) for job in jobs}

    def function_of(self, job, number):
        if job.function is remade:
            return jax.jit(lambda x: remade(x))
        return job.function if number // 2 % 2 else self.jitted[job.name]


class Torch(Framework):
    def __init__(self, jobs, gradients):
        super().__init__(jobs, gradients, torch.zeros((), device="cpu" if is_stand_in else "cuda"))
        self.on_stream = (
            contextlib.nullcontext if is_stand_in else functools.partial(torch.cuda.stream, torch.cuda.Stream())
        )

    def run(self, number):
        with self.on_stream():
            super().run(number)


class TorchGraph(Torch):
    """Captures on one set of inputs, and replays on the other."""

    graph = None

    def capture(self, number):
        self.graph, self.variant = torch.cuda.CUDAGraph(), number % 2
        with self.on_stream():
            self.held = [[x.clone() for x in inputs[1 - self.variant]] for inputs in self.inputs]
            self.graph.capture_begin(capture_error_mode="thread_local")
            self.results = [job.function(*held) for job, held in zip(self.jobs, self.held, strict=True)]
            gc.collect()
            self.graph.capture_end()

    def run(self, number):
        if self.graph is None:
            return
        with self.on_stream():
            for held, inputs in zip(self.held, self.inputs, strict=True):
                for to, x in zip(held, inputs[self.variant], strict=True):
                    to.copy_(x)
            self.graph.replay()
            for job, results in zip(self.jobs, self.results, strict=True):
                job.check("in TorchGraph", self.variant, results)
        self.graph = self.results = None


def gradients_of(job, inputs):
    """Those of the floating inputs."""
    places = [at for at, x in enumerate(job.inputs[0]) if x.dtype.kind != "i"]

    def function(*primals):
        return arrays_in(job.function(*(dict(enumerate(inputs)) | dict(zip(places, primals, strict=True))).values()))

    return frameworks.gradients(function, [inputs[at] for at in places])


def wait_for(futures):
    """Names every failure, since after a fault on the GPU the first one need not be the cause."""
    if errors := [error for future in futures if (error := future.exception())]:
        raise ExceptionGroup("lanes failed", errors)


class Soak:
    def __init__(self):
        # The stand-in runs no kernel, so more jobs would only take time.
        jobs, on_cpu = basic_jobs() + ([] if is_stand_in else layer_jobs() + attention_jobs()), torch.zeros(())
        gradients = {
            job.name: [gradients_of(job, [frameworks.like(x, on_cpu) for x in inputs]) for inputs in job.inputs]
            for job in jobs
            if job.has_gradient
        }
        self.pool = ThreadPoolExecutor(8)
        wait_for([self.pool.submit(plan_of, job.function, *job.inputs[0]) for job in jobs])  # Compiles side by side.
        self.direct = [Direct(jobs), Direct(jobs)]
        self.graphs = [DirectGraph(jobs), *([] if is_stand_in else [TorchGraph(jobs, gradients)])]
        in_frameworks = [Jax(jobs, gradients), *(Torch(jobs, gradients) for _ in range(1 if is_stand_in else 2))]
        self.lanes = [*self.direct, *self.graphs, *in_frameworks]
        self.work = collections.Counter()

    def run_round(self, number):
        if number == 0:  # The frameworks set themselves up, in ways that may wait for the whole GPU.
            for lane in self.lanes:
                lane.run(number)
        else:
            wait_for([*(self.pool.submit(lane.run, number) for lane in self.lanes), self.pool.submit(gc.collect)])
        gc.collect()  # What the frameworks have dropped would break a capture. What cubind drops must not.
        with ThreadPoolExecutor(len(self.direct)) as new_threads:
            for lane in self.graphs:
                launches = [new_threads.submit(other.run, number + 1) for other in self.direct]
                lane.capture(number)
                wait_for(launches)
        for lane in self.lanes:
            if isinstance(lane, Direct):
                lane.check()
        if is_stand_in:
            self.work.update((step["kind"], step["captured"]) for step in take_work())


def gauges():
    found = {"resident MiB": resident_mib, "open files": open_files}
    if is_stand_in:
        return found
    found["JAX's MiB"] = lambda: jax.devices()[0].memory_stats()["bytes_in_use"] / MIB
    found["PyTorch's MiB"] = lambda: torch.cuda.memory_allocated() / MIB
    gauge = device_gauge()
    return found | ({"device MiB": gauge} if gauge else {})


def settle():
    """Gives back what pools keep for reuse, since that depends on how the threads happened to overlap."""
    gc.collect()
    cb.DeviceArray.free_dropped()
    if not is_stand_in:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with in_context():
            check(driver.cuDeviceGraphMemTrim(0))


def run(rounds, warm_up):
    """Prints the readings, and fails if one has grown."""
    faulthandler.enable()
    started, soak = time.monotonic(), Soak()
    gc.freeze()  # Or each collection would walk all of JAX and PyTorch.
    readings, due = collections.defaultdict(list), {warm_up + (rounds - 1) * step // 5 for step in range(6)}
    for number in range(warm_up + rounds):
        faulthandler.dump_traceback_later(200, exit=True)
        try:
            soak.run_round(number)
        except Exception as error:
            error.add_note(f"in round {number}")
            raise
        if number in due:
            settle()
            if not readings:
                readers = gauges()
            for name, read in readers.items():
                readings[name].append(round(read(), 1))
            latest = ", ".join(f"{name} {values[-1]}" for name, values in readings.items())
            print(f"round {number}, {time.monotonic() - started:.0f} s: {latest}", flush=True)
    grown = growths(readings, ALLOWED)
    assert not grown, "; ".join(grown)
    if is_stand_in:
        for captured in (False, True):
            assert soak.work["launch", captured] and soak.work["allocate", captured] == soak.work["free", captured] > 0

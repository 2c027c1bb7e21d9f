"""Runs a case of the campaign on each backend, with every op in guarded and poisoned memory, as `cb.check` does."""

import traceback

import numpy as np

import cubind as cb
from cubind import _core
from cubind._adapters import frameworks
from cubind._base.spec import spec_of
from cubind._calls import watching
from cubind._tools.check.comparison import Tolerance
from cubind._tools.check.harness import buffers_of_call, buffers_of_plan, cpu_harness
from cubind._tools.check.memory_faults import Investigation
from cubind._tools.check.report import Section
from tests.slow.kinds import case_of, kind_of


class Guarded:
    """Stands in for each op that names a backend. GPU kernels run in `remote`, which a crash or a hang may cost."""

    def __init__(self, seed, backend, remote):
        self.seed, self.backend, self.remote = seed, backend, remote
        self.calls = []

    def __call__(self, run, invocation, given):
        # A builder of masks cannot name one.
        backend = self.backend if invocation.name == "attention.lists" else invocation.named_backend()
        if backend is None:
            return run(invocation, given)
        inputs = [frameworks.to_host(array) for array in given]
        specs = [spec_of(array) for array in inputs]
        self.calls.append(f"{invocation.name}({', '.join(map(str, specs))})")
        if backend == "cpu":
            call = invocation.cpu_call(specs)
            buffers = buffers_of_call(call)
            trial = cpu_harness(call, inputs).run
        else:
            plan = self.tuned_plan(invocation, specs) if backend == "tuned" else invocation.choose(specs).plan
            self.remote.load(cb.Plan(plan), 0, inputs)
            buffers, trial = buffers_of_plan(plan, 0), self.remote.run
        section = Section(invocation.name, backend)
        tolerance = Tolerance().after(buffer.spec.dtype for buffer in buffers if buffer.role != "scratch")
        outputs = Investigation(section, buffers, trial, tolerance).carry_out(1 if backend == "cpu" else 4).outputs
        assert not section.faults, "\n".join(map(str, section.faults))
        return [frameworks.like(output, given[0]) for output in outputs]

    def tuned_plan(self, invocation, specs):
        """The tuner may choose any config that plans, so every other case turns up to three knobs."""
        rng, knobs = np.random.default_rng([self.seed, 1]), invocation.knobs
        names = rng.permutation(sorted(knobs))[: 3 * rng.integers(2)]
        config = {str(name): int(rng.choice(knobs[name])) for name in names}
        while config:
            try:
                plan = invocation.with_config(config).choose(specs).plan
            except (cb.InvalidArgument, cb.Unsupported):
                config.popitem()
                continue
            self.calls[-1] += f" with config={config}"
            return plan
        return invocation.choose(specs).plan


def failures_of(seed, remote=None):
    """A report on each backend that is wrong or declines. Without a RemoteHarness, only the cpu backend runs."""
    kind, case, reports = kind_of(seed), case_of(seed), []
    for backend in ("cpu", *(_core.op_backends(kind.ops[0]) if remote else ())):
        guarded = Guarded(seed, backend, remote)
        try:
            with frameworks.watched(watching.Watcher(guarded)):
                case.check(backend)
            absent = set(kind.ops) - {call.partition("(")[0] for call in guarded.calls}
            assert not absent, f"these did not run: {absent}"
        except Exception:
            lines = [f"seed {seed} fails on {backend}: {kind.draw.__name__}: {case.text}"]
            lines += [f"  ran {call}" for call in guarded.calls]
            lines += [f"  to repeat it, set CUBIND_TEST_CAMPAIGN_SEED={seed} CUBIND_TEST_CAMPAIGN_CASES=1"]
            reports.append("\n".join([*lines, traceback.format_exc(limit=-3)]))
    return reports

"""Examines one call of an op: where it can run, what it does to memory, and whether its values are right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cubind import _core
from cubind._adapters import frameworks
from cubind._base.arrays import framework_of
from cubind._base.errors import InvalidArgument, KernelFault, Unsupported
from cubind._base.spec import Array, Spec, spec_of
from cubind._calls.invocation import Invocation
from cubind._calls.reference import run_reference
from cubind._calls.watching import Runner
from cubind._kernels.plan import Plan
from cubind._tools.check import emulated, evidence, mismatches, regions, sanitizer
from cubind._tools.check.comparison import Tolerance, excesses
from cubind._tools.check.harness import (
    STATES,
    ZERO,
    Buffer,
    Run,
    buffers_of_call,
    buffers_of_plan,
    buffers_with,
    cpu_harness,
)
from cubind._tools.check.memory_faults import Investigation
from cubind._tools.check.options import Options
from cubind._tools.check.remote import RemoteHarness
from cubind._tools.check.report import Section
from cubind._tools.worker import Failure


class CallCheck:
    def __init__(
        self,
        run: Runner,
        invocation: Invocation,
        inputs: list[Array],
        model: Array,
        options: Options,
        remote: RemoteHarness,
    ) -> None:
        self._specs = [spec_of(array) for array in inputs]
        self._home = frameworks.adapter_of(model).gpu_of(model)
        emulation = emulated.emulation_for(invocation, self._specs, on_host=self._home is None)
        self._chose_emulator = invocation.emulation is not None
        invocation = invocation.under(emulation)
        if changes := options.changes_to(invocation.name):
            if unknown := changes.keys() - invocation.knobs.keys():
                knobs = ", ".join(invocation.knobs) or "none"
                raise InvalidArgument(f"check: {invocation.name} has no knob {min(unknown)}; it has {knobs}")
            invocation = invocation.with_config({**_config_of(invocation, self._specs), **changes}).under(emulation)
        self._run, self._invocation, self._inputs, self._model = run, invocation, inputs, model
        self._options, self._remote = options, remote
        self._output_specs = invocation.output_specs(self._specs)
        dtypes = (spec.dtype for spec in self._specs + self._output_specs)
        self._cpu_call = invocation.cpu_call(self._specs)
        self._tolerance = Tolerance(options.rtol, options.atol, call=self._cpu_call).after(dtypes)
        self.section = Section(invocation.name, "not run", invocation.knobs, _config_of(invocation, self._specs))
        self.is_usable = True

    def examine(self) -> list[Array]:
        if all(spec.size == 0 for spec in self._output_specs):
            self.section.notes.append("its outputs are empty")
            return self._zeros()
        if (emulation := self._invocation.emulation) is not None:
            try:
                return self._examine_in_emulator(emulation)
            except Unsupported as reason:
                return self._do_without_emulator(str(reason))
        if self._cpu_call is not None and self._invocation.named_backend() == "cpu":
            return self._examine_on_cpu(self._cpu_call)
        if _core.why_no_gpu():
            size = f"{emulated.LIBRARY_BYTES >> 20} MiB"
            return self._do_without_emulator(f"its inputs are over {size}; under cubind.emulate() any size is tried")
        return self._examine_on_gpu()

    def _is_library_op_left_to_us(self) -> bool:
        """True if the caller has asked for no kernel, so that the CPU backend will do."""
        return self._cpu_call is not None and not self._chose_emulator and self._invocation.named_backend() is None

    def _do_without_emulator(self, reason: str) -> list[Array]:
        if self._cpu_call is None or not self._is_library_op_left_to_us():
            return self._leave_out(f"it cannot be emulated: {reason}")
        self.section.evidence.clear()
        self.section.notes[:] = [f"its kernels are not emulated: {reason}"]
        self._invocation = self._invocation.under(None)
        return self._examine_on_cpu(self._cpu_call)

    def _examine_on_cpu(self, call: _core.Call) -> list[Array]:
        self.section.title = "cpu backend"
        buffers = buffers_of_call(call)
        outputs = self._investigate(buffers, cpu_harness(call, self._inputs).run, None)
        self.section.notes.append("the cpu backend is the reference of the others, so its values are not compared")
        if self._home is None:
            self._compare_paths(buffers, outputs)
        return outputs

    def _examine_in_emulator(self, emulation: _core.Emulation) -> list[Array]:
        planner = self._invocation.for_emulator()
        choice = planner.decide(self._specs)[0] if self._is_library_op_left_to_us() else planner.choose(self._specs)
        if choice.plan is None:
            raise Unsupported("no plan serves these inputs: " + "; ".join(choice.declined))
        _core.EmulatedPlan(choice.plan, emulation)  # It refuses what it cannot run.
        buffers = buffers_with(choice.plan, emulation.sm_count)
        expected = self._begin(choice, f"in the emulator, as {emulation.arch}")
        self._remote.emulate(Plan(choice.plan), emulation, self._inputs)
        try:
            outputs = self._investigate(buffers, self._remote.run, expected, emulated.STATES)
            if not choice.declined:  # The fallback policy may forbid the framework's call.
                self._compare_paths(buffers, outputs)
        except KernelFault as fault:
            outputs = self._zeros()
            message = str(fault).removeprefix(f"{self._invocation.name}: ")
            self.section.blame(emulated.kind_of(fault), fault.buffer, self._in_poison(message) or message)
        except Failure as failure:
            advice = "; it is too large, so check smaller arrays or raise timeout" if failure.status == "hang" else ""
            raise Unsupported(f"{failure}{advice}") from None
        self.section.notes.append("no GPU ran it: the emulator did, under several seeds")
        if self._options.sanitize:
            self.section.notes.append("compute-sanitizer does not run in the emulator")
        return self._end(outputs, expected)

    def _begin(self, choice: _core.Choice, where: str) -> list[Array] | None:
        """Gives the results to expect."""
        way = f"{choice.backend} backend" if self._cpu_call else f"plan function {choice.backend}"
        self.section.title = f"{way} {where}"
        expected = self._expect(self._inputs)
        if expected is None:
            self.section.notes.append("it has no reference, so its values are not compared")
        return expected

    def _end(self, outputs: list[Array], expected: list[Array] | None) -> list[Array]:
        self.is_usable &= not self.section.faults
        # So that the ops after a faulty one are not blamed for what it gave them.
        return outputs if self.is_usable or expected is None else expected

    def _examine_on_gpu(self) -> list[Array]:
        choice = self._invocation.choose(self._specs)
        if choice.plan is None:
            return self._leave_out("no plan serves these inputs: " + "; ".join(choice.declined))
        plan, device = Plan(choice.plan), self._home or 0
        buffers = buffers_of_plan(choice.plan, device)
        expected = self._begin(choice, f"on {self._invocation.settings.target().name}")
        self._remote.load(plan, device, self._inputs)
        try:
            outputs = self._investigate(buffers, self._remote.run, expected)
        except Failure as failure:
            outputs, self.is_usable = self._zeros(), False
            self.section.blame("hang" if failure.status == "hang" else "crash", None, self._explain(failure))
        if self._options.sanitize and not any(fault.kind == "hang" for fault in self.section.faults):
            sanitizer.sanitize(self.section, plan, device, self._inputs, self._options.timeout)
        if self._home is not None:
            self._compare_paths(buffers, outputs)
        elif not self.section.faults:
            self.section.notes.append("its arrays are not on the GPU, so it ran through Plan.run alone")
        return self._end(outputs, expected)

    def _investigate(
        self,
        buffers: Sequence[Buffer],
        run: Run,
        expected: list[Array] | None,
        states: Mapping[_core.CardState, str] = STATES,
    ) -> list[Array]:
        inputs = {buffer.name: array for buffer, array in zip(buffers, self._inputs, strict=False)}
        self.section.evidence += [evidence.of_input(name, array) for name, array in inputs.items()]
        outcome = Investigation(self.section, buffers, run, self._tolerance).carry_out(self._options.repeats, states)

        def misread() -> tuple[str, str] | None:
            if self._invocation.reference is None:
                return None
            return mismatches.misread_input(inputs, outcome.outputs, self._run_reference, self._tolerance)

        results = dict(zip(_output_names(buffers), outcome.outputs, strict=True))
        mismatches.compare(self.section, results, expected, self._tolerance, outcome.unsound, misread=misread)
        if expected is not None and outcome.on_few_sms is not None and not self.section.faults:
            advice = "Check what a block carries from one tile to the next"
            for name, where, worst in self._differences(list(results), outcome.on_few_sms, expected):
                message = f"with plan.sm_count at 16 it is wrong in {where}; {worst}. {advice}"
                self.section.blame("mismatch", name, message)
        return outcome.outputs

    def _differences(
        self, names: Sequence[str], outputs: Sequence[Array], expected: Sequence[Array]
    ) -> Iterator[tuple[str, str, str]]:
        """For each output that is wrong: its name, where it is wrong, and its worst element."""
        ratios = excesses(outputs, expected, self._tolerance)
        for name, got, want, ratio in zip(names, outputs, expected, ratios, strict=True):
            if (ratio > 1).any():
                yield name, regions.describe(name, ratio > 1), evidence.worst(name, got, want, ratio)

    def _in_poison(self, failure: str) -> str | None:
        if self._remote.poison.byte == ZERO:
            return None
        return (
            f"the op runs in zeroed memory, but not when outputs and scratch start as bytes "
            f"{self._remote.poison.byte:#x}: {failure}. "
            "It takes an index, a count or a flag from memory that it has not set"
        )

    def _explain(self, failure: Failure) -> str:
        if blamed := self._in_poison(str(failure)):
            return blamed
        if failure.status == "hang":
            return (
                f"{failure}. Check that every thread reaches each barrier, and that all roles agree on each trip count"
            )
        return f"{failure}. The sanitizer names the kernel and the access"

    def _compare_paths(self, buffers: Sequence[Buffer], direct: Sequence[Array]) -> None:
        """Only a sound op may run in the caller's process."""
        if self.section.faults or not self.is_usable:
            return
        framework = framework_of(self._model)
        copies = tuple(frameworks.like(array, self._model) for array in self._inputs)
        outputs = [frameworks.to_host(output) for output in self._run(self._invocation, copies)]
        advice = "Look for work on another stream, or state that the kernel keeps between calls"
        for name, where, worst in self._differences(_output_names(buffers), outputs, direct):
            message = f"{framework} and Plan.run differ in {where}; in {framework} {worst}. {advice}"
            self.section.blame("paths_differ", name, message)
        if not self.section.faults:
            self.section.notes.append(f"{framework} and Plan.run agree")

    def _leave_out(self, reason: str) -> list[Array]:
        self.section.blame("not_run", None, reason)
        expected = self._expect(self._inputs)
        self.is_usable = expected is not None
        return self._zeros() if expected is None else expected

    def _expect(self, inputs: Sequence[Array]) -> list[Array] | None:
        if self._cpu_call is not None:
            return frameworks.load("numpy").call(self._invocation.on_cpu(), inputs)
        if self._invocation.original is not None and not _core.why_no_gpu():
            try:
                outputs = self._invocation.original(inputs)
                self.section.notes.append("it is compared with the function itself, in PyTorch")
                return outputs
            except Unsupported as error:
                self.section.notes.append(str(error))
        return None if self._invocation.reference is None else self._run_reference(inputs)

    def _run_reference(self, inputs: Sequence[Array]) -> list[Array]:
        copies = [frameworks.like(array, self._model) for array in inputs]
        with frameworks.full_precision():
            results = run_reference(self._invocation, copies, self._output_specs, lambda array, dtype: array)
        return [frameworks.to_host(x).astype(spec.dtype) for x, spec in zip(results, self._output_specs, strict=True)]

    def _zeros(self) -> list[Array]:
        return [_zeros_of(spec) for spec in self._output_specs]


def _config_of(invocation: Invocation, inputs: Sequence[Spec]) -> Mapping[str, Any]:
    """The caller's, or that of a tuning table."""
    has_target = invocation.emulation is not None or not _core.why_no_gpu()
    if invocation.config or not invocation.knobs or not has_target or invocation.named_backend() == "cpu":
        return invocation.config
    chosen = invocation.for_emulator().decide(inputs)[1]
    return chosen.config if chosen else {}


def _zeros_of(spec: Spec) -> Array:
    return np.zeros(tuple(map(int, spec.shape)), spec.dtype)


def _output_names(buffers: Sequence[Buffer]) -> list[str]:
    return [buffer.name for buffer in buffers if buffer.role == "output"]

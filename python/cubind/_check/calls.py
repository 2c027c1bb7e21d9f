"""Examines each call of an op that a function makes, and gives the function outputs to go on with."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cubind import _core, _numpy
from cubind._check import arrays, evidence, mismatches, regions, sanitizer
from cubind._check.comparison import Tolerance, excesses
from cubind._check.memory_faults import Investigation
from cubind._check.remote import RemoteRig
from cubind._check.report import Section
from cubind._check.rig import ZERO, Buffer, Poison, Rig, Trial, buffers_of_call, buffers_of_plan
from cubind._errors import InvalidArgument, Unsupported
from cubind._interception import Runner
from cubind._invocation import Invocation
from cubind._plan import Plan
from cubind._reference import run_reference
from cubind._spec import Array, Spec, spec_of
from cubind._worker import Failure

_MAX_TIMEOUT = 86400


@dataclasses.dataclass(frozen=True)
class Options:
    rtol: float | None
    atol: float | None
    repeats: int
    sanitize: bool
    timeout: float
    configs: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (
                isinstance(value, int | float | np.integer | np.floating) and 0 <= value < 2**63
            ):
                raise InvalidArgument(f"check: {name} is {value!r:.80}; pass a finite number from 0 up, below 2^63")
        if not isinstance(self.repeats, int | np.integer) or self.repeats < 1:
            raise InvalidArgument(f"check: repeats is {self.repeats!r}; pass an integer from 1 up")
        if not (isinstance(self.timeout, int | float | np.number) and 0 < self.timeout <= _MAX_TIMEOUT):
            raise InvalidArgument(f"check: timeout is {self.timeout!r}; pass seconds, at most {_MAX_TIMEOUT}")
        if not isinstance(self.configs, Mapping) or not all(
            isinstance(op, str) and isinstance(knobs, Mapping) for op, knobs in self.configs.items()
        ):
            raise InvalidArgument(f"check: configs is {self.configs!r:.80}; pass {{op's name: {{knob: value}}}}")
        if self.sanitize not in (True, False):
            raise InvalidArgument(f"check: sanitize is {self.sanitize!r:.80}; pass True or False")
        if self.sanitize:
            if reason := _core.why_no_gpu():
                raise Unsupported(f"check: sanitize needs a GPU: {reason}")
            sanitizer.find()

    def changes_to(self, op: str) -> dict[str, Any]:
        return {knob: value for knob, value in self.configs.get(op, {}).items() if value is not None}


class Examiner:
    """The handler for `intercepted`. A call that repeats an earlier one, values and all, is examined once."""

    def __init__(self, options: Options) -> None:
        self.sections: list[Section] = []
        self.tolerance = Tolerance(options.rtol, options.atol)
        """For the results of all the calls together."""
        self.is_usable = True
        """False once a call has gone wrong, after which the function's own results mean nothing."""
        self._options = options
        self._remote = RemoteRig(float(options.timeout))
        self._outputs: dict[Hashable, list[Array]] = {}

    def close(self) -> None:
        self._remote.close()

    def __call__(self, run: Runner, invocation: Invocation, given: Sequence[Array]) -> list[Array]:
        inputs = arrays.in_one_framework(given)
        model = inputs[0] if inputs else sys.modules["jax"].numpy.zeros(())
        hosts = [arrays.to_host(array) for array in inputs]
        key = invocation, tuple((spec_of(host), evidence.checksum(host)) for host in hosts)
        if key not in self._outputs:
            call = _Call(run, invocation, hosts, model, self._options, self._remote)
            self._outputs[key] = call.examine()
            self.sections.append(call.section)
            self.tolerance = self.tolerance.after(array.dtype for array in (*hosts, *self._outputs[key]))
            self.is_usable &= call.is_usable
        return [arrays.like(output, model) for output in self._outputs[key]]


class _Call:
    def __init__(
        self,
        run: Runner,
        invocation: Invocation,
        inputs: list[Array],
        model: Array,
        options: Options,
        remote: RemoteRig,
    ) -> None:
        self._specs = [spec_of(array) for array in inputs]
        if changes := options.changes_to(invocation.name):
            if unknown := changes.keys() - invocation.knobs.keys():
                knobs = ", ".join(invocation.knobs) or "none"
                raise InvalidArgument(f"check: {invocation.name} has no knob {min(unknown)}; it has {knobs}")
            invocation = invocation.with_config({**_config_of(invocation, self._specs), **changes})
        self._run, self._invocation, self._inputs, self._model = run, invocation, inputs, model
        self._options, self._remote = options, remote
        self._output_specs = invocation.output_specs(self._specs)
        dtypes = (spec.dtype for spec in self._specs + self._output_specs)
        self._tolerance = Tolerance(options.rtol, options.atol).after(dtypes)
        self._cpu_call = invocation.cpu_call(self._specs)
        self.section = Section(invocation.name, "not run", invocation.knobs, _config_of(invocation, self._specs))
        self.is_usable = True

    def examine(self) -> list[Array]:
        if all(spec.size == 0 for spec in self._output_specs):
            self.section.notes.append("its outputs are empty")
            return self._zeros()
        no_gpu = _core.why_no_gpu()
        if self._cpu_call is not None and (no_gpu or self._invocation.named_backend() == "cpu"):
            return self._examine_on_cpu(self._cpu_call)
        if no_gpu:
            return self._leave_out(f"its kernel needs a GPU: {no_gpu}")
        return self._examine_on_gpu()

    def _examine_on_cpu(self, call: _core.Call) -> list[Array]:
        self.section.title = "cpu backend"
        buffers = buffers_of_call(call)
        outputs = self._investigate(buffers, Rig(buffers, self._inputs, call.run_on_cpu).run, None)
        self.section.notes.append("the cpu backend is the reference of the others, so its values are not compared")
        if arrays.gpu_of(self._model) is None:
            self._compare_paths(buffers, outputs)
        return outputs

    def _examine_on_gpu(self) -> list[Array]:
        choice = self._invocation.choose(self._specs)
        if choice.plan is None:
            return self._leave_out("no plan serves these inputs: " + "; ".join(choice.declined))
        home = arrays.gpu_of(self._model)
        plan, device = Plan(choice.plan), home or 0
        way = f"{choice.backend} backend" if self._cpu_call else f"plan function {choice.backend}"
        self.section.title = f"{way} on {self._invocation.settings.target().name}"
        buffers = buffers_of_plan(choice.plan, device)
        expected = self._expect(self._inputs)
        if expected is None:
            self.section.notes.append("it has no reference, so its values are not compared")
        self._remote.load(plan, device, self._inputs)
        try:
            outputs = self._investigate(buffers, self._remote.run, expected)
        except Failure as failure:
            outputs, self.is_usable = self._zeros(), False
            self.section.blame("hang" if failure.status == "hang" else "crash", None, self._explain(failure))
        if self._options.sanitize and not any(fault.kind == "hang" for fault in self.section.faults):
            sanitizer.sanitize(self.section, plan, device, self._inputs, self._options.timeout)
        if home is not None:
            self._compare_paths(buffers, outputs)
        elif not self.section.faults:
            self.section.notes.append("its arrays are not on the GPU, so it ran on the direct path alone")
        self.is_usable &= not self.section.faults
        # So that the ops after a faulty one are not blamed for what it gave them.
        return outputs if self.is_usable or expected is None else expected

    def _investigate(
        self, buffers: Sequence[Buffer], run: Callable[[Poison], Trial], expected: list[Array] | None
    ) -> list[Array]:
        inputs = {buffer.name: array for buffer, array in zip(buffers, self._inputs, strict=False)}
        self.section.evidence += [evidence.of_input(name, array) for name, array in inputs.items()]
        outcome = Investigation(self.section, buffers, run, self._tolerance).carry_out(self._options.repeats)

        def misread() -> tuple[str, str] | None:
            if self._invocation.reference is None:
                return None
            return mismatches.misread_input(inputs, outcome.outputs, self._run_reference, self._tolerance)

        results = dict(zip(_output_names(buffers), outcome.outputs, strict=True))
        mismatches.compare(self.section, results, expected, self._tolerance, outcome.unsound, misread=misread)
        return outcome.outputs

    def _explain(self, failure: Failure) -> str:
        if self._remote.poison.byte != ZERO:
            return (
                f"the op runs in zeroed memory, but not when outputs and scratch start as bytes "
                f"{self._remote.poison.byte:#x}: {failure}. "
                "It takes an index, a count or a flag from memory that it has not set"
            )
        if failure.status == "hang":
            return (
                f"{failure}. Check that every thread reaches each barrier, and that all roles agree on each trip count"
            )
        return f"{failure}. The sanitizer names the kernel and the access"

    def _compare_paths(self, buffers: Sequence[Buffer], direct: Sequence[Array]) -> None:
        """Only a sound op may run in the caller's process."""
        if self.section.faults or not self.is_usable:
            return
        framework = arrays.framework_of(self._model)
        copies = tuple(arrays.like(array, self._model) for array in self._inputs)
        outputs = [arrays.to_host(output) for output in self._run(self._invocation, copies)]
        ratios = excesses(outputs, direct, self._tolerance)
        for name, got, want, ratio in zip(_output_names(buffers), outputs, direct, ratios, strict=True):
            if (ratio > 1).any():
                self.section.blame(
                    "paths_differ",
                    name,
                    f"{framework} and the direct path differ in {regions.describe(name, ratio > 1)}; in {framework} "
                    f"{evidence.worst(name, got, want, ratio)}. Look for work on another stream, or state that the "
                    "kernel keeps between calls",
                )
        if not self.section.faults:
            self.section.notes.append(f"{framework} and the direct path agree")

    def _leave_out(self, reason: str) -> list[Array]:
        self.section.blame("not_run", None, reason)
        expected = self._expect(self._inputs)
        self.is_usable = expected is not None
        return self._zeros() if expected is None else expected

    def _expect(self, inputs: Sequence[Array]) -> list[Array] | None:
        if self._cpu_call is not None:
            return _numpy.call(self._invocation.on_cpu(), inputs)
        return None if self._invocation.reference is None else self._run_reference(inputs)

    def _run_reference(self, inputs: Sequence[Array]) -> list[Array]:
        copies = [arrays.like(array, self._model) for array in inputs]
        declared = [(spec.shape, spec.dtype) for spec in self._output_specs]
        with arrays.precisely():
            results = run_reference(self._invocation, copies, declared, lambda array, dtype: array)
        return [arrays.to_host(x).astype(spec.dtype) for x, spec in zip(results, self._output_specs, strict=True)]

    def _zeros(self) -> list[Array]:
        return [_zeros_of(spec) for spec in self._output_specs]


def _config_of(invocation: Invocation, inputs: Sequence[Spec]) -> Mapping[str, Any]:
    """The caller's, or that of a tuning table."""
    if invocation.config or not invocation.knobs or _core.why_no_gpu() or invocation.named_backend() == "cpu":
        return invocation.config
    chosen = invocation.decide(inputs)[1]
    return chosen.config if chosen else {}


def _zeros_of(spec: Spec) -> Array:
    return np.zeros(tuple(map(int, spec.shape)), spec.dtype)


def _output_names(buffers: Sequence[Buffer]) -> list[str]:
    return [buffer.name for buffer in buffers if buffer.role == "output"]

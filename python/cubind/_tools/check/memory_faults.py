"""The faults that need no reference: they show when one call runs again and again in different garbage."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from cubind import _core
from cubind._base.spec import Array
from cubind._tools.check import evidence, regions
from cubind._tools.check.comparison import Tolerance, differing_bits, excesses, words_of
from cubind._tools.check.harness import GUARD_BYTES, HUGE, NAN, STATES, ZERO, Buffer, Place, Poison, Run
from cubind._tools.check.report import Section


@dataclasses.dataclass
class Outcome:
    outputs: list[Array]
    """From memory that held zeros."""
    unsound: list[Array]
    """For each output, the elements that a fault already accounts for."""
    on_few_sms: list[Array] | None
    """The outputs with plan.sm_count at 16, if a repeat came to that."""


class Investigation:
    def __init__(self, section: Section, buffers: Sequence[Buffer], run: Run, tolerance: Tolerance) -> None:
        self._section, self._buffers, self._run_trial, self._tolerance = section, buffers, run, tolerance
        self._names = [buffer.name for buffer in buffers if buffer.role == "output"]
        self._damage: dict[tuple[int, bool], tuple[int, int, int]] = {}
        self._changed: dict[int, Array] = {}
        self._first: list[Array] = []
        self._on_few_sms: list[Array] | None = None

    def carry_out(self, repeats: int, states: Mapping[_core.CardState, str] = STATES) -> Outcome:
        """`states` has the words for each state of the card."""
        try:
            self._first = self._run(Poison(ZERO))
            unstable = self._repeat(repeats, states)
            poisoned = {byte: self._run(Poison(byte)) for byte in (NAN, HUGE)}
            unwritten = [
                _holds(first, ZERO) & _holds(poisoned[NAN][at], NAN) & _holds(poisoned[HUGE][at], HUGE)
                for at, first in enumerate(self._first)
            ]
            # While runs differ by themselves, a difference says nothing about the poison.
            tainted = unstable if _any(unstable) else self._trace_poison(poisoned, unwritten)
            self._report_unwritten(unwritten)
        finally:
            self._report_writes()
        unsound = [one | other for one, other in zip(unwritten, tainted, strict=True)]
        return Outcome(self._first, unsound, self._on_few_sms)

    def _run(self, poison: Poison, state: _core.CardState = _core.CardState.HOT_L2) -> list[Array]:
        trial = self._run_trial(poison, state)
        for at, guards in trial.damage.items():
            for guard in guards:
                side = at, guard[1] < 0
                self._damage[side] = max(self._damage.get(side, guard), guard)
        for at, changed in trial.changed.items():
            self._changed[at] = self._changed.get(at, False) | changed
        return trial.outputs

    def _differences(self, outputs: Sequence[Array]) -> list[Array]:
        return [ratio > 1 for ratio in excesses(outputs, self._first, self._tolerance)]

    def _repeat(self, repeats: int, states: Mapping[_core.CardState, str]) -> list[Array]:
        unstable = [np.zeros(first.shape, bool) for first in self._first]
        examples: dict[int, str] = {}
        rounded: set[str] = set()
        for state in itertools.islice(itertools.cycle(states), 1, repeats):
            outputs = self._run(Poison(ZERO), state)
            twin = self._first
            if state == _core.CardState.FEW_SMS:  # It may sum in another order, so it has to agree with its like.
                twin = self._on_few_sms = self._run(Poison(ZERO), state)
            for at, ratio in enumerate(excesses(outputs, twin, self._tolerance)):
                unstable[at] = unstable[at] | (ratio > 1)
                if (ratio > 1).any():
                    worst = evidence.worst(self._names[at], outputs[at], twin[at], ratio)
                    examples[at] = f"{states[state]} {worst}"
                elif differing_bits(outputs[at], twin[at]).any():
                    rounded.add(self._names[at])
        for at, example in sorted(examples.items()):
            name = self._names[at]
            self._section.blame(
                "race",
                name,
                f"{repeats} runs on the same memory differ in {regions.describe(name, unstable[at])}; in one "
                f"{example}. Look for a missing barrier, atomic or proxy fence, or shared memory that is read before "
                "it is written. The sanitizer names races in shared memory, but not a missing proxy fence",
            )
        if rounded and not examples:
            names = ", ".join(sorted(rounded))
            self._section.notes.append(f"{names}: the last bits differ from run to run, as after atomic sums")
        elif not examples and repeats > 1:
            self._section.notes.append(f"{repeats} runs gave the same bits")
        return unstable

    def _trace_poison(self, poisoned: dict[int, list[Array]], unwritten: list[Array]) -> list[Array]:
        """Finds the garbage that reaches a result, by poisoning one place at a time."""

        def spoiled(outputs: Sequence[Array]) -> list[Array]:
            return [wrong & ~skip for wrong, skip in zip(self._differences(outputs), unwritten, strict=True)]

        by_byte = {byte: spoiled(outputs) for byte, outputs in poisoned.items()}
        tainted = [one | other for one, other in zip(*by_byte.values(), strict=True)]
        if not _any(tainted):
            return tainted
        byte = NAN if _any(by_byte[NAN]) else HUGE
        places = [Place("contents", at) for at, buffer in enumerate(self._buffers) if buffer.role != "input"]
        places += [Place("guards", at) for at in range(len(self._buffers))]
        is_explained = False
        for place in places:
            # Twice, so that a rare race does not accuse whichever place was being tried.
            reached = spoiled(self._run(Poison(byte, place)))
            if _any(reached) and _any(spoiled(self._run(Poison(byte, place)))):
                self._blame_place(place, self._where(reached))
                is_explained = True
        if not is_explained:
            self._section.blame(
                "race", None, f"one run in several differs in {self._where(tainted)}, whatever the memory held before"
            )
        return tainted

    def _blame_place(self, place: Place, reached: str) -> None:
        name = self._buffers[place.buffer].name
        if place.part == "guards":
            message = f"the op reads outside {name}, and what it finds there reaches {reached}. Check the last tile"
            self._section.blame("out_of_bounds", name, message)
            return
        advice = f"If the op adds to it, zero it first: plan.fill({name}, 0)"
        message = f"the op reads {name} before it writes it, and the garbage there reaches {reached}. {advice}"
        self._section.blame("uninitialized", name, message)

    def _where(self, marks: Sequence[Array]) -> str:
        pairs = zip(self._names, marks, strict=True)
        return "; ".join(regions.describe(name, marked) for name, marked in pairs if marked.any())

    def _report_unwritten(self, unwritten: Sequence[Array]) -> None:
        # An accumulator that was never zeroed also has entries to which nothing was added.
        accumulators = {fault.buffer for fault in self._section.faults if fault.kind == "uninitialized"}
        for name, marked in zip(self._names, unwritten, strict=True):
            if marked.any() and name not in accumulators:
                self._section.blame(
                    "unwritten",
                    name,
                    f"nothing wrote {regions.describe(name, marked)}. Check the grid and any early return; if the "
                    f"kernel expects zeros there, add plan.fill({name}, 0)",
                )

    def _report_writes(self) -> None:
        for (at, is_before), (count, first, last) in sorted(self._damage.items()):
            buffer = self._buffers[at]
            item_bytes = buffer.spec.dtype.itemsize
            side = "before" if is_before else "past the end of"
            reaches_guard_end = first == -GUARD_BYTES or last == buffer.size_bytes + GUARD_BYTES - 1
            self._section.blame(
                "out_of_bounds",
                buffer.name,
                f"the op writes {'at least ' * reaches_guard_end}{count} bytes {side} "
                f"{buffer.name}, which has {buffer.spec.size} elements: at the flat indices {first // item_bytes} to "
                f"{last // item_bytes}. Check the kernel's bounds, and the size that it assumes",
            )
        for at, changed in sorted(self._changed.items()):
            name = self._buffers[at].name
            self._section.blame(
                "changed_input",
                name,
                f"the op overwrites its input: {regions.describe(name, changed)}. Give the kernel a copy in scratch, "
                "or declare aliases=",
            )


def _holds(array: Array, byte: int) -> Array:
    words = words_of(array)
    return (words == int.from_bytes(bytes([byte]) * words.itemsize)).all(-1)


def _any(marks: Sequence[Array]) -> bool:
    return any(marked.any() for marked in marks)

"""Makes one kernel of many instructions, each of which gets its own random operands and keeps its own results.

A case is PTX in which <s32> is an operand of that type, <=s32> a result, and <f16x2~> an operand whose elements are
small integers, so that sums of products are exact. <f32^> has moderate values, and <f32*4> is a vector of four. A
result such as <=f32:3> may be that many units in the last place from the card's; <=f32:-9> may be 2**-9 from it.

A case may use these registers: %lane, %thread (in the block), %tile (the address of TILE_BYTES of shared memory, which
hold the family's `tile` operands), %own (16 bytes of shared memory), %slot (16 bytes of global memory), %operands, and
for its own purposes %x, %y, %wide and %p.
"""

import dataclasses
import hashlib
import re

import ml_dtypes
import numpy as np

import cubind as cb

BLOCK = 128
TILE_BYTES = 32768
FLOATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
PLACEHOLDER = re.compile(r"<(=?)(pred|[a-z]+\d+(?:m\d)?)(?:x(\d))?([~^]?)(?:\*(\d+))?(?::(-?\d+))?>")


def random_bits(label, count):
    """The same on every machine, and with every NumPy."""
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * count), np.uint64)


def width_of(element):
    return 8 * np.dtype(FLOATS[element]).itemsize if element in FLOATS else int(element[1:].replace("red", "32"))


def random_elements(label, element, style, count):
    width = width_of(element)
    bits, choice, pick = random_bits(label, 3 * count).reshape(3, count)
    moderate = ((bits >> 11).astype(float) / 2**52 - 1) * 2.0 ** ((pick % 8).astype(int) - 3)
    if element in FLOATS:
        limits = ml_dtypes.finfo(FLOATS[element])
        special = [0, 1, 0.5, 1.5, 2.5, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 2.0**31]
        special = np.array(special, float)[pick % len(special)] * np.where(bits % 2, -1, 1)
        numbers = {"~": (bits % 7).astype(float) - 3, "^": moderate}.get(style, np.where(choice % 3, moderate, special))
        with np.errstate(over="ignore"):
            chosen = numbers.astype(FLOATS[element]).view(f"u{width // 8}").astype(np.uint64)
    else:
        special = np.array([0, 1, 2**64 - 1, 2**64 - 2, 2 ** (width - 1), 2 ** (width - 1) - 1], np.uint64)
        chosen = bits % 32 if style else np.where(choice % 3, bits % 72, special[pick % len(special)])
    return (chosen if style else np.where(choice % 3 == 1, bits, chosen)) & np.uint64(2**width - 1)


@dataclasses.dataclass(frozen=True)
class Value:
    """One register of a case."""

    case: str
    number: int
    element: str
    packed: int
    style: str
    tolerance: int

    @property
    def bits(self):
        return max(width_of(self.element) * self.packed, 16)

    def random(self, count):
        parts = random_elements(f"{self.case} {self.number}", self.element, self.style, count * self.packed)
        shifts = np.arange(self.packed, dtype=np.uint64) * np.uint64(width_of(self.element))
        return (parts.reshape(count, self.packed) << shifts).sum(1, dtype=np.uint64)

    def elements(self, results):
        width = max(width_of(self.element), 8)
        return results.view(f"u{width // 8}").reshape(len(results), -1)[:, : self.packed].copy()

    def canonical(self, results):
        """PTX does not say which NaN an instruction gives."""
        elements = self.elements(results)
        if self.element in FLOATS:
            elements[np.isnan(elements.view(FLOATS[self.element]))] = 1 << width_of(self.element) - 1 | 1
        return elements

    def mismatches(self, ours, cards):
        """For each thread, whether the two are further apart than the case allows."""
        if self.tolerance == 0:
            return (self.canonical(ours) != self.canonical(cards)).any(1)
        limits = ml_dtypes.finfo(FLOATS[self.element])
        with np.errstate(all="ignore"):
            ours, cards = (self.elements(each).view(FLOATS[self.element]).astype(float) for each in (ours, cards))
            unit = np.maximum(np.abs(cards), float(limits.tiny)) * float(limits.eps)
            allowed = (
                self.tolerance * unit if self.tolerance > 0 else 2.0**self.tolerance * np.maximum(np.abs(cards), 1)
            )
            is_near = np.isfinite(cards) & (np.abs(ours - cards) <= allowed)
        return ~(is_near | (ours == cards) | (np.isnan(ours) & np.isnan(cards))).all(1)


@dataclasses.dataclass
class Family:
    cases: list[str]
    tile: str = "<b32>"
    threads: int = 1024

    def __post_init__(self):
        self.sources, self.results = [], []
        self.body = "\n".join(self._code_of(case) for case in self.cases)
        self.has_exact_results = any(value.tolerance == 0 for value in self.results)

    def _code_of(self, case):
        before, after = [], []

        def register(match):
            is_result, element, packed, style, count, tolerance = match.groups()
            names = []
            for _ in range(int(count or 1)):
                value = Value(case, len(before), element, int(packed or 1), style, int(tolerance or 0))
                values, name = self.results if is_result else self.sources, f"%v{len(before)}"
                at = 8 * self.threads * len(values)
                kind = "pred" if element == "pred" else f"b{value.bits}"
                load, store = f"ld.global.{kind} {name}, [%in+{at}];", f"st.global.{kind} [%out+{at}], {name};"
                if element == "pred":
                    load = f"ld.global.b32 %x, [%in+{at}]; and.b32 %x, %x, 1; setp.ne.b32 {name}, %x, 0;"
                    store = f"selp.b32 %x, 1, 0, {name}; st.global.b32 [%out+{at}], %x;"
                before.append(f".reg .{kind} {name}; {'' if is_result else load}")
                after.append(store if is_result else "")
                values.append(value)
                names.append(name)
            return "{" + ", ".join(names) + "}" if count else names[0]

        text = PLACEHOLDER.sub(register, case)
        return f"{{ {' '.join(before)}\n{text}{'' if text.startswith('{') else ';'}\n{' '.join(after)} bar.sync 0; }}"

    def ptx(self):
        return f"""
            .version 8.7
            .target sm_90a
            .address_size 64
            .visible .entry run(.param .u64 operands, .param .u64 tile, .param .u64 results, .param .u64 slots) {{
              .shared .align 1024 .b8 shared_tile[{TILE_BYTES}];
              .shared .align 16 .b8 shared_slots[{16 * BLOCK}];
              .reg .b32 %lane, %thread, %tile, %own, %x, %y;
              .reg .b64 %operands, %in, %out, %slot, %wide;
              .reg .pred %p;
              mov.u32 %lane, %laneid; mov.u32 %thread, %tid.x; mov.u32 %tile, shared_tile;
              mov.u32 %own, shared_slots; mad.lo.u32 %own, %thread, 16, %own;
              mov.u32 %x, %ctaid.x; mad.lo.u32 %x, %x, {BLOCK}, %thread;
              ld.param.u64 %operands, [operands]; mad.wide.u32 %in, %x, 8, %operands;
              ld.param.u64 %out, [results]; mad.wide.u32 %out, %x, 8, %out;
              ld.param.u64 %slot, [slots]; mad.wide.u32 %slot, %x, 16, %slot;
              mul.lo.u32 %x, %thread, 4;
            fill:
              ld.param.u64 %wide, [tile]; mad.wide.u32 %wide, %x, 2, %wide; ld.global.b32 %y, [%wide];
              add.u32 %x, %x, %tile; st.shared.b32 [%x], %y; sub.u32 %x, %x, %tile;
              add.u32 %x, %x, {4 * BLOCK}; setp.lt.u32 %p, %x, {TILE_BYTES}; @%p bra fill;
              fence.proxy.async; bar.sync 0;
              {self.body}
            }}"""

    def inputs(self):
        _, element, packed, style, *_ = PLACEHOLDER.fullmatch(self.tile).groups()
        tile = Value("tile", 0, element, int(packed or 1), style, 0).random(TILE_BYTES // 4)
        return np.stack([value.random(self.threads) for value in self.sources]), tile

    def op(self):
        kernel = cb.Module.from_ptx(self.ptx())["run"]

        @cb.op(outputs=lambda *_: cb.Spec((len(self.results), self.threads), np.uint64))
        def instructions(plan, operands, tile, results):
            slots = plan.scratch((self.threads, 16), np.uint8)
            plan.fill(results, 0)
            plan.launch(kernel, grid=self.threads // BLOCK, block=BLOCK, args=(operands, tile, results, slots))

        return instructions

    def digests(self, results):
        """Of the results that must have the card's bits, by case."""
        hashes = {}
        for value, row in zip(self.results, results, strict=True):
            if value.tolerance == 0:
                hashes.setdefault(value.case, hashlib.sha256()).update(value.case.encode() + value.canonical(row).data)
        return {case: digest.hexdigest()[:8] for case, digest in hashes.items()}

    def differences(self, ours, cards):
        """A line for each case that differs, with its first such thread."""
        operands, lines = self.inputs()[0], {}
        for value, mine, theirs in zip(self.results, ours, cards, strict=True):
            if (wrong := np.flatnonzero(value.mismatches(mine, theirs))).size:
                at = wrong[0]
                given = [
                    f"{row[at]:x}" for each, row in zip(self.sources, operands, strict=True) if each.case == value.case
                ]
                lines.setdefault(
                    value.case, f"{len(wrong)} threads; {given[:4]} gives {mine[at]:x}, not {theirs[at]:x}"
                )
        return [f"{case}: {line}" for case, line in lines.items()]

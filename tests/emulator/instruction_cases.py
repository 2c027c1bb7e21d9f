"""The instructions that are compared with the card, in the notation of instruction_kernels.py."""

import itertools
import re

from tests.emulator.instruction_kernels import Family


def each(*templates, **choices):
    """Every way to fill in $name, from a string of choices in which "-" is the empty one."""
    cases = []
    for template in templates:
        names = sorted(set(re.findall(r"\$([A-Z])", template)))
        for chosen in itertools.product(*(choices[name].split() for name in names)):
            case = template
            for name, text in zip(names, chosen, strict=True):
                case = case.replace(f"${name}", "" if text == "-" else text)
            cases.append(case)
    return cases


INTEGERS = "s16 u16 s32 u32 s64 u64"
ROUNDINGS = "rn rz rm rp"
HALVES = "f16 f16x2 bf16 bf16x2"

INTEGER = [
    *each("$O.$T <=$T>, <$T>, <$T>", O="add sub mul.lo mul.hi min max", T=INTEGERS),
    *each("$O.$T <=$T>, <$T>, <$T>, <$T>", O="mad.lo mad.hi sad", T=INTEGERS),
    # PTX leaves a division by zero open.
    *each("{ .reg .b$W d; or.b$W d, <$S$W>, 2; $O.$S$W <=$S$W>, <$S$W>, d; }", O="div rem", S="s u", W="16 32 64"),
    *each("$O.$T <=$T>, <$T>", O="abs neg", T="s16 s32 s64"),
    *each("mul.wide.$S16 <=$S32>, <$S16>, <$S16>", "mad.wide.$S32 <=$S64>, <$S32>, <$S32>, <$S64>", S="s u"),
    *each("mul24.$H.$T <=$T>, <$T>, <$T>", "mad24.$H.$T <=$T>, <$T>, <$T>, <$T>", H="lo hi", T="s32 u32"),
    *each("$O.s32 <=s32>, <s32>, <s32>", O="add.sat sub.sat min.relu max.relu"),
    *each("$O.$T <=$T>, <$T>, <$T>", O="add min max", T="s16x2 u16x2"),
    "mad.hi.sat.s32 <=s32>, <s32>, <s32>, <s32>",
    *each("$O.$S.$T <=s32>, <b32>, <b32>, <s32>", O="dp4a dp2a.lo dp2a.hi", S="s32 u32", T="s32 u32"),
    *each(
        "$O.cc.$T <=$T>, <$T>, <$T>; $Oc.cc.$T <=$T>, <$T>, <$T>; $Pc.$T <=$T>, <$T>, <$T>",
        "mad.lo.cc.$T <=$T>, <$T>, <$T>, <$T>; madc.hi.cc.$T <=$T>, <$T>, <$T>, <$T>; addc.$T <=$T>, 0, 0",
        O="add sub",
        P="add sub",
        T="u32 s32 u64",
    ),
]

BITS = [
    *each("$O.$T <=$T>, <$T>, <$T>", "not.$T <=$T>, <$T>", O="and or xor", T="pred b16 b32 b64"),
    *each("cnot.$T <=$T>, <$T>", "shl.$T <=$T>, <$T>, <u32>", T="b16 b32 b64"),
    *each("shr.$T <=$T>, <$T>, <u32>", T=INTEGERS),
    *each("$O.$T <=u32>, <$T>", "brev.$T <=$T>, <$T>", O="popc clz", T="b32 b64"),
    *each("bfind$M.$T <=u32>, <$T>", M="- .shiftamt", T="s32 u32 s64 u64"),
    *each("bfe.$T <=$T>, <$T>, <u32>, <u32>", T="s32 u32"),
    *each("bfe.$T <=$T>, <$T>, <u32~>, <u32~>", T="s64 u64"),
    "bfi.b32 <=b32>, <b32>, <b32>, <u32>, <u32>",
    "bfi.b64 <=b64>, <b64>, <b64>, <u32~>, <u32~>",
    *each("shf.$D.$M.b32 <=b32>, <b32>, <b32>, <u32>", D="l r", M="wrap clamp"),
    *each("szext.$M.$T <=$T>, <$T>, <u32>", "bmsk.$M.b32 <=b32>, <u32>, <u32>", M="wrap clamp", T="s32 u32"),
    *each("prmt.b32$M <=b32>, <b32>, <b32>, <b32>", M="- .f4e .b4e .rc8 .ecl .ecr .rc16"),
    *each("lop3.b32 <=b32>, <b32>, <b32>, <b32>, $N", N="0x1A 0xE8 0x96"),
    *each("fns.b32 <=b32>, <b32>, <u32~>, $N", N="0 1 3 -1 -2"),
    "mov.b64 <=b16*4>, <b64>; mov.b64 <=b64>, <b32*2>; mov.b32 <=b32>, <b16*2>; mov.b32 <=b16*2>, <b32>",
]

FLOAT = [
    *each("$O.$R$F.f32 <=f32>, <f32>, <f32>", O="add sub mul div", R=ROUNDINGS, F="- .ftz"),
    *each("$O.$R.f64 <=f64>, <f64>, <f64>", O="add sub mul div", R=ROUNDINGS),
    *each("fma.$R.$T <=$T>, <$T>, <$T>, <$T>", "$O.$R.$T <=$T>, <$T>", O="rcp sqrt", R=ROUNDINGS, T="f32 f64"),
    *each("$O.sat.f32 <=f32>, <f32>, <f32>", "fma.rn$F.f32 <=f32>, <f32>, <f32>, <f32>", O="add mul", F=".sat .ftz"),
    *each("$O.$T <=$T>, <$T>, <$T>", "$U.$T <=$T>, <$T>", O="min max", U="abs neg", T=f"f32 f64 {HALVES}"),
    *each("$O$M.$T <=$T>, <$T>, <$T>", O="min max", M=".NaN .xorsign.abs .NaN.xorsign.abs", T="f32 f16x2 bf16x2"),
    *each("$O.ftz.$T <=$T>, <$T>, <$T>", "$U.ftz.$T <=$T>, <$T>", O="min max", U="abs neg", T="f32 f16"),
    *each("copysign.$T <=$T>, <$T>, <$T>", T="f32 f64"),
    *each("$O.rn.$T <=$T>, <$T>, <$T>", "fma.rn$M.$T <=$T>, <$T>, <$T>, <$T>", O="add sub mul", M="- .relu", T=HALVES),
    *each("$O$M.$T <=$T>, <$T>, <$T>", O="add mul", M=".ftz .sat", T="f16 f16x2"),
]

APPROXIMATE = [
    *each("$O.approx$F.f32 <=f32:2>, <f32>", O="rcp sqrt rsqrt ex2", F="- .ftz"),
    *each("lg2.approx$F.f32 <=f32:-21>, <f32>", "$O.approx$F.f32 <=f32:-18>, <f32^>", O="sin cos", F="- .ftz"),
    *each("div.$M$F.f32 <=f32:3>, <f32^>, <f32>", M="approx full", F="- .ftz"),
    "tanh.approx.f32 <=f32:-11>, <f32>",
    *each("tanh.approx.$T <=$T:2>, <$T>", T=HALVES),
    *each("ex2.approx.$T <=$T:2>, <$T>", T="f16 f16x2"),
    *each("ex2.approx.ftz.$T <=$T:2>, <$T^>", T="bf16 bf16x2"),
    *each("$O.f64 <=f64:-19>, <f64^>", O="rcp.approx.ftz rsqrt.approx.ftz rsqrt.approx"),
]

COMPARISON = [
    *each("setp.$C.$T <=pred>, <$T>, <$T>", C="eq ne lt le gt ge", T=INTEGERS),
    *each("setp.$C.u32 <=pred>, <u32>, <u32>", C="lo ls hi hs"),
    *each(
        "setp.$C.$T <=pred>, <$T>, <$T>", C="eq ne lt le gt ge equ neu ltu leu gtu geu num nan", T="f32 f64 f16 bf16"
    ),
    *each("setp.lt.$B.ftz.f32 <=pred>|<=pred>, <f32>, <f32>, !<pred>", B="and or xor"),
    *each("setp.gtu.$T <=pred>|<=pred>, <$T>, <$T>", "set.lt.$T.$T <=$T>, <$T>, <$T>", T="f16x2 bf16x2"),
    *each("set.ge.u32.$T <=u32>, <$T>, <$T>", T="s32 f32 f64 f16 f16x2 bf16x2"),
    "set.lt.and.f32.f32 <=f32>, <f32>, <f32>, <pred>; set.le.f16.f16 <=f16>, <f16>, <f16>",
    *each("selp.$T <=$T>, <$T>, <$T>, <pred>", "slct.$T.$C <=$T>, <$T>, <$T>, <$C>", T="b16 f32 s64", C="s32 f32"),
    *each("testp.$C.$T <=pred>, <$T>", C="finite infinite number notanumber normal subnormal", T="f32 f64"),
]

CONVERSION = [
    *each("cvt.$D.$T <=$D>, <$T>", D=f"s8 u8 {INTEGERS}", T=f"s8 u8 {INTEGERS}"),
    *each("cvt.sat.$D.$T <=$D>, <$T>", D="s8 u8 s16 u16", T="s32 u32 s64"),
    "cvt.sat.u32.s32 <=u32>, <s32>; cvt.sat.s32.u32 <=s32>, <u32>; cvt.sat.u64.s64 <=u64>, <s64>",
    *each("cvt.$R.$D.$T <=$D>, <$T>", R=ROUNDINGS, D="f16 bf16 f32 f64", T="s32 u32 s64 u64"),
    *each("cvt.$Ri.$D.$T <=$D>, <$T>", R=ROUNDINGS, D="s32 u32 s64 u64", T="f16 bf16 f32 f64"),
    *each("cvt.rzi.$D.$T <=$D>, <$T>", D="s8 u8 s16 u16", T="f16 f32 f64"),
    *each("cvt.$Ri.$T.$T <=$T>, <$T>", R=ROUNDINGS, T="f16 bf16 f32 f64"),
    *each(
        "cvt.$R.$D.$T <=$D>, <$T>", "cvt.$R$F.f32.f64 <=f32>, <f64>", R=ROUNDINGS, F="- .ftz", D="f16 bf16", T="f32 f64"
    ),
    *each("cvt.$D.$T <=$D>, <$T>", "cvt$F.f64.f32 <=f64>, <f32>", F="- .ftz", D="f32 f64", T="f16 bf16"),
    "cvt.sat.f32.f32 <=f32>, <f32>; cvt.ftz.f32.f32 <=f32>, <f32>; cvt.rpi.ftz.s32.f32 <=s32>, <f32>",
    "cvt.rn.f16.bf16 <=f16>, <bf16>; cvt.rn.bf16.f16 <=bf16>, <f16>",
    *each("cvt.$R$M.$T.f32 <=$T>, <f32>, <f32>", R="rn rz", M="- .relu .satfinite", T="f16x2 bf16x2"),
    *each("cvt.$R.tf32.f32 %x, <f32>; and.b32 <=f32>, %x, 0xFFFFE000", R="rn rz rna.satfinite"),
    "cvt.rna.tf32.f32 <=f32>, <f32^>",
    *each(
        "cvt.rn.satfinite$M.$T.f32 <=$T>, <f32>, <f32>",
        "cvt.rn.satfinite$M.$T.f16x2 <=$T>, <f16x2>",
        "cvt.rn$M.f16x2.$T <=f16x2>, <$T>",
        M="- .relu",
        T="e4m3x2 e5m2x2",
    ),
    *each("cvt.pack.sat.$T.s32 <=b32>, <s32>, <s32>", T="s16 u16"),
    *each("cvt.pack.sat.$T.s32.b32 <=b32>, <s32>, <s32>, <b32>", T="s8 u8 s4 u4"),
]

HALF_MASK = "and.b32 %x, %lane, 16; shl.b32 %x, 0xFFFF, %x"
LANES = [
    *each("shfl.sync.$M.b32 <=b32>|<=pred>, <b32>, <u32>, $C, -1", M="up down bfly idx", C="0 31 0x1800 0x181F 0x1007"),
    *each("vote.sync.$M.pred <=pred>, !<pred>, -1", M="all any uni"),
    *each("and.b32 %x, %lane, 30; shl.b32 %x, 3, %x; vote.sync.$M.pred <=pred>, <pred>, %x", M="all any uni"),
    f"{HALF_MASK}; vote.sync.ballot.b32 <=b32>, <pred>, %x",
    *each("match.any.sync.$T <=b32>, <$T~>, -1", "match.all.sync.$T <=b32>|<=pred>, <$T>, -1", T="b32 b64"),
    "match.all.sync.b32 <=b32>|<=pred>, %tile, -1",
    *each(f"{HALF_MASK}; redux.sync.$O.$T <=$T>, <$T>, %x", O="add min max", T="s32 u32"),
    *each("redux.sync.$O.b32 <=b32>, <b32>, -1", O="and or xor"),
    "elect.sync <=u32>|<=pred>, -1; activemask.b32 <=b32>",
    *each("mov.u32 <=u32>, %$S", S="lanemask_eq lanemask_lt lanemask_le lanemask_gt lanemask_ge ntid.x nctaid.x tid.y"),
    "bar.red.popc.u32 <=u32>, 1, <pred>; bar.red.or.pred <=pred>, 2, 128, <pred>; bar.red.and.pred <=pred>, 3, !<pred>",
]


def atomic(operation, kind, operands=1):
    given = ", ".join([f"<{kind}>"] * operands)
    plain = "b" + str(int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1))
    return [
        f"st.{space}.{plain} [{at}], <{kind}>; atom.{space}.{operation}.{kind} <={kind}>, [{at}], {given};"
        f"ld.{space}.{plain} <={kind}>, [{at}]"
        for space, at in (("global", "%slot"), ("shared", "%own"))
    ]


MBARRIER = "mbarrier.init.shared.b64 [%own], 3"
PHASE = "mbarrier.test_wait.parity.shared.b64 <=pred>, [%own], 0"
MEMORY = [
    *(case for kind in ("s32", "u32", "u64", "f32", "f64") for case in atomic("add", kind)),
    *(case for kind in HALVES.split() for case in atomic("add.noftz", kind)),
    *(case for name in ("min", "max") for kind in ("s32", "u32", "s64", "u64") for case in atomic(name, kind)),
    *(case for name in ("and", "or", "xor", "exch") for kind in ("b32", "b64") for case in atomic(name, kind)),
    *atomic("inc", "u32"),
    *atomic("dec", "u32"),
    *(case for kind in ("b16", "b32", "b64") for case in atomic("cas", kind, 2)),
    "st.global.v4.f32 [%slot], <f32*4>; red.global.add.v4.f32 [%slot], <f32*4>; ld.global.v4.f32 <=f32*4>, [%slot]",
    *each(
        "st.global.v2.b32 [%slot], <f16x2*2>; red.global.$O.noftz.v2.f16x2 [%slot], <f16x2*2>;"
        "ld.global.v2.b32 <=f16x2*2>, [%slot]",
        O="add min max",
    ),
    *each("st.shared.v2.b64 [%own], <b64*2>; ld.shared.$T <=b64>, [%own+8]", T="s8 u8 s16 u16 s32 u32"),
    "st.shared.v4.b8 [%own], <u8*4>; cvt.u64.u32 %wide, %own; cvta.shared.u64 %wide, %wide; ld.b32 <=b32>, [%wide];"
    "isspacep.shared <=pred>, %wide; isspacep.global <=pred>, %wide; isspacep.global <=pred>, %slot",
    *each(
        "rem.u32 %x, <u32>, $N + 1; mad.wide.u32 %wide, %thread, 16, %operands; st.shared.v2.b64 [%own], <b64*2>;"
        "cp.async.ca.shared.global [%own], [%wide], $N, %x; cp.async.wait_all; ld.shared.v2.b64 <=b64*2>, [%own]",
        N="4 8 16",
    ),
    "cp.async.cg.shared.global [%own], [%operands], 16, <pred>; cp.async.commit_group; cp.async.wait_group 0;"
    "ld.shared.v2.b64 <=b64*2>, [%own]",
    f"{MBARRIER}; mbarrier.arrive.shared.b64 %wide, [%own], 2; {PHASE}; mbarrier.arrive_drop.shared.b64 _, [%own];"
    f"{PHASE}; mbarrier.test_wait.shared.b64 <=pred>, [%own], %wide; mbarrier.arrive.shared.b64 _, [%own], 2; {PHASE};"
    "mbarrier.inval.shared.b64 [%own]",
    f"{MBARRIER}; mbarrier.expect_tx.shared.b64 [%own], 48; mbarrier.arrive.shared.b64 _, [%own], 3; {PHASE};"
    f"mbarrier.complete_tx.shared.b64 [%own], 48; {PHASE}; mbarrier.inval.shared.b64 [%own]",
    *each(
        "st.global.v2.b64 [%slot], <b64*2>; st.shared.v2.b64 [%own], <b64*2>; fence.proxy.async;"
        "cp$R [%slot], [%own], 16; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
        "ld.global.v2.b64 <=b64*2>, [%slot]",
        R=".async.bulk.global.shared::cta.bulk_group "
        + " ".join(each(".reduce.async.bulk.global.shared::cta.bulk_group.$O", O="add.u64 max.s32 xor.b32 inc.u32")),
    ),
    *each(
        "st.global.v4.b32 [%slot], <$T*4>; st.shared.v4.b32 [%own], <$T*4>; fence.proxy.async;"
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.$T [%slot], [%own], 16; cp.async.bulk.commit_group;"
        "cp.async.bulk.wait_group 0; ld.global.v4.b32 <=$T*4>, [%slot]",
        T="f32",
    ),
]


def mma(shape, kind, sums="f32", style="~", tolerance=""):
    m, n, k = map(int, re.findall(r"\d+", shape))
    bits = {"tf32": 32, "e4m3": 8, "e5m2": 8}.get(kind) or int(re.search(r"\d+", kind)[0])
    per = max(32 // bits, 1)
    operand = {"tf32": "f32", "f64": "f64"}.get(kind, f"{kind}x{per}") + ("" if kind[0] in "su" else style)
    held, count = ("f16x2", m * n // 64) if sums == "f16" else (sums, m * n // 32)
    return (
        f"mma.sync.aligned.{shape}.row.col.{sums}.{kind}.{kind}.{sums} <={held}*{count}{tolerance}>,"
        f"<{operand}*{m * k // 32 // per}>, <{operand}*{n * k // 32 // per}>, <{held}{style}*{count}>"
    )


def wmma(shape, left, right):
    """The layout of its fragments is the machine's own, so the result goes through memory."""
    m, n = map(int, re.findall(r"\d+", shape)[:2])
    a, b, c = ("{" + ", ".join(f"{name}{at}" for at in range(8)) + "}" for name in "abc")
    return (
        "{ .reg .b32 a<8>, b<8>, c<8>; shr.u32 %y, %thread, 5; mad.lo.u32 %y, %y, 1024, %tile;"
        f"wmma.load.a.sync.aligned.{left}.{shape}.shared.f16 {a}, [%y], 32;"
        f"wmma.load.b.sync.aligned.{right}.{shape}.shared.f16 {b}, [%y+4096], 48;"
        f"wmma.mma.sync.aligned.{left}.{right}.{shape}.f32.f32 {c}, {a}, {b}, {{{', '.join(['0f3F800000'] * 8)}}};"
        f"wmma.store.d.sync.aligned.{left}.{shape}.shared.f32 [%y+16384], {c}, {n if left == 'row' else m};"
        "bar.sync 0; mad.lo.u32 %y, %lane, 32, %y;"
        "ld.shared.v4.f32 <=f32*4>, [%y+16384]; ld.shared.v4.f32 <=f32*4>, [%y+16400]; }"
    )


SHAPES = {
    "f16": "m16n8k8 m16n8k16",
    "bf16": "m16n8k8 m16n8k16",
    "tf32": "m16n8k4 m16n8k8",
    "e4m3": "m16n8k16 m16n8k32",
    "e5m2": "m16n8k32",
}
MMA = [
    *each(
        "rem.u32 %x, <u32>, 512; mad.lo.u32 %x, %x, 16, %tile; ldmatrix.sync.aligned.m8n8.x$N$T.shared.b16 <=b32*$N>, [%x]",
        "st.shared.v2.b64 [%own], <b64*2>; bar.sync 0; stmatrix.sync.aligned.m8n8.x$N$T.shared.b16 [%own], <b32*$N>;"
        "bar.sync 0; ld.shared.v4.b32 <=b32*4>, [%own]",
        N="1 2 4",
        T="- .trans",
    ),
    "movmatrix.sync.aligned.m8n8.trans.b16 <=b32>, <b32>",
    *(mma(shape, kind) for kind, shapes in SHAPES.items() for shape in shapes.split()),
    *(mma(shapes.split()[-1], kind, style="^", tolerance=":-14") for kind, shapes in SHAPES.items()),
    *(mma(shape, "f16", "f16") for shape in SHAPES["f16"].split()),
    *(mma(shape, kind, "s32") for shape in ("m8n8k16", "m16n8k16", "m16n8k32") for kind in ("s8", "u8")),
    *(mma(shape, "s4", "s32") for shape in ("m8n8k32", "m16n8k64")),
    *(mma(shape, "f64", "f64") for shape in ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16")),
    mma("m16n8k16", "f64", "f64", "^", ":-40"),
    *(
        wmma(shape, *orders)
        for shape in ("m16n16k16", "m32n8k16", "m8n32k16")
        for orders in (("row", "col"), ("col", "row"))
    ),
]


def wgmma(kind, columns, swizzle, *, sums="f32", in_registers=False, flags="1, 1", style="~", tolerance="", start=0):
    """Every stride of the descriptors differs, so a layout that took the wrong one would show."""
    operand = {"tf32": "f32", "f16": "f16x2", "bf16": "bf16x2"}.get(kind, f"{kind}x4")
    held, count = ("f16x2", columns // 4) if sums == "f16" else (sums, columns // 2)
    terms = {"tf32": 8, "f16": 16, "bf16": 16}.get(kind, 32)
    names = [f"d{at}" for at in range(count)]

    def descriptor(name, offset):
        high = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62 | (1024 if swizzle else 384) // 16 << 32 | 2048 // 16 << 16
        return f"add.u32 %x, %tile, {offset + start}; bfe.u32 %x, %x, 4, 14; mad.wide.u32 {name}, %x, 1, {high};"

    return (
        f"{{ .reg .b32 d<{count}>; .reg .b64 a, b; {descriptor('a', 0)} {descriptor('b', 12288)}"
        + "".join(f"mov.b32 {name}, <{held}{style}>;" for name in names)
        + f"wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n{columns}k{terms}.{sums}.{kind}.{kind}"
        f"{{{', '.join(names)}}}, {f'<{operand}{style}*4>' if in_registers else 'a'}, b, 1{flags and ', '}{flags};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        + "".join(f"mov.b32 <={held}{tolerance}>, {name};" for name in names)
        + "}"
    )


SWIZZLES = (0, 32, 64, 128)
WGMMA = {
    "f16x2~": [
        *(wgmma("f16", 48, swizzle, flags=f"1, 1, {t}, {t}") for swizzle in SWIZZLES for t in (0, 1)),
        wgmma("f16", 128, 128, flags="-1, 1, 0, 1"),
        wgmma("f16", 16, 128, flags="1, -1, 0, 0", start=96),
        wgmma("f16", 16, 64, sums="f16", flags="1, 1, 0, 0", start=32),
        wgmma("f16", 24, 128, in_registers=True, flags="1, 1, 1"),
    ],
    "bf16x2^": [wgmma("bf16", 32, 128, flags="1, 1, 0, 0", style="^", tolerance=":-14")],
    "f32~": [wgmma("tf32", 16, swizzle, in_registers=swizzle == 64) for swizzle in SWIZZLES],
    "e4m3x4~": [wgmma("e4m3", 16, swizzle, in_registers=swizzle == 64) for swizzle in SWIZZLES],
    "e5m2x4^": [wgmma("e5m2", 32, 128, style="^", tolerance=":-3")],
    "b32": [wgmma(kind, 16, 128, sums="s32", in_registers=kind == "u8", flags="") for kind in ("s8", "u8")],
}

FAMILIES = {
    "integer": Family(INTEGER),
    "bits": Family(BITS),
    "float": Family(FLOAT, threads=4096),
    "approximate": Family(APPROXIMATE, threads=4096),
    "comparison": Family(COMPARISON),
    "conversion": Family(CONVERSION, threads=2048),
    "lanes": Family(LANES),
    "memory": Family(MEMORY),
    "mma": Family(MMA, tile="<f16x2~>", threads=256),
    **{f"wgmma-{tile.strip('~^')}": Family(cases, tile=f"<{tile}>", threads=128) for tile, cases in WGMMA.items()},
}

#include "cubind/emulator/emulator.h"
#include "cubind/emulator/program.h"
#include "cubind/plan/plan.h"
#include "targets.h"

namespace cubind::fuzz {
namespace {

std::string kernel_with(std::string_view body, std::string_view before = "") {
  return concat(".version 8.7\n.target sm_90a\n.address_size 64\n.file 1 \"a.cu\"\n", before,
                R"(.entry k(.param .u64 out, .param .align 64 .b8 map[128]) .maxntid 128 {
    .reg .b32 %r<9>; .reg .b64 %d<4>; .reg .b16 h; .reg .pred p, q;
    .shared .align 1024 .b8 tile[2048]; .shared .b64 done;
    .loc 1 2 3, function_name $s+1, inlined_at 1 4 5
    mov.u32 %r0, %tid.x; mov.u32 %r1, tile; mad.lo.u32 %r1, %r0, 4 * 4, %r1; setp.eq.u32 p, %r0, 0;
    mov.u32 %r2, %ctaid.x; ld.param.u64 %d0, [out]; mad.wide.u32 %d0, %r2, 2048, %d0; mad.wide.u32 %d0, %r0, 16, %d0;
    st.shared.v4.b32 [%r1], {%r0, 0f3F800000, -1, 0x7}; @p mbarrier.init.shared::cta.b64 [done], 1;
    fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;
    )",
                body, "}");
}

std::vector<std::string> program_seeds() {
  return {
      kernel_with(
          R"(cvt.rn.f32.s32 %r3, %r0; fma.rz.ftz.f32 %r3, %r3, 1.5e-1, %r3; cvt.rn.satfinite.e4m3x2.f32 h, %r3, %r3;
        cvt.rzi.s64.f32 %d1, %r3; div.s64 %d1, %d1, -1; bfe.s32 %r4, %r3, %r0, 9; mul.hi.u64 %d1, %d1, %d0;
        shfl.sync.bfly.b32 %r4|q, %r4, 1, 31, -1; vote.sync.any.pred q, !p, -1; bar.red.popc.u32 %r5, 1, 128, q;
        atom.global.cas.b32 %r5, [%d0+4], 0, %r4; mov.b64 {%r6, _}, %d1; red.global.add.noftz.f16x2 [%d0], %r6;)"),
      kernel_with(
          R"({ .param .b32 a, b; st.param.b32 [a], 3; ld.global.u64 %d1, [table+8]; call (b), %d1, (a), type; }
        and.b32 %r3, %r0, 1; targets: .branchtargets one, two; brx.idx %r3, targets; one: exit; two: bar.sync 0;)",
          R"(.func (.param .b32 y) f(.param .b32 x); .global .u64 table[2] = {0, f}; .const .b8 c[] = {1, 0xFF(f)};
        .func (.param .b32 y) f(.param .b32 x) { .reg .b32 n; .reg .pred z; .local .b8 own[8];
          ld.param.b32 n, [x]; st.local.b32 [own+4], n; setp.eq.s32 z, n, 0; @z ret; sub.s32 n, n, 1;
          { .param .b32 a, b; st.param.b32 [a], n; call.uni (b), f, (a); } st.param.b32 [y], n; } )"),
      kernel_with(R"(ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r3, %r4}, [%r1];
        mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r5, %r6}, {%r3, %r4}, {%r3}, {0, 0};
        wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r5, %r6}, {%r3, %r3, %r4, %r4}, 0x80040, p, 1, -1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; fence.proxy.async; bar.sync 0;
        @p mbarrier.arrive.expect_tx.shared.b64 _, [done], 256;
        @p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [map, {4, -1}], [done];
        { again: mbarrier.try_wait.parity.shared.b64 q, [done], 0; @!q bra again; }
        cp.async.ca.shared.global [%r1], [%d0], 8, 3; cp.async.wait_all; fence.proxy.async;
        cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%d0], [%r1], 16;)"),
  };
}

/// Parses the text, decodes it, and runs a cluster of two blocks.
bool fuzz_program(std::string_view input) try {
  const emulator::LoadedModule module{std::string(input)};
  const emulator::Program program = emulator::link(module, "k", "k");
  emulator::Gpu gpu(DeviceInfo::typical(Arch::of_card(90)), {.seed = input.size(), .max_instructions = 2000});
  std::vector<float> memory(1024);
  void* out = gpu.map("out", memory.data(), 4096, true);
  std::vector<float> tensor(64);
  std::vector<char> other(kMaxArgumentBytes);
  emulator::Gpu::encode_tensor_map(
      other.data(), {.dtype = DType::kFloat32, .rank = 2, .shape = {8, 8}, .strides_bytes = {32}, .box = {8, 8}},
      gpu.map("tensor", tensor.data(), 256, false));
  std::vector<void*> args(program.arguments.size(), other.data());
  if (!args.empty() && program.arguments[0].bytes == sizeof(out)) args[0] = static_cast<void*>(&out);
  gpu.launch(program, {.grid = {2, 1, 1}, .block = {128, 1, 1}, .cluster = {2, 1, 1}}, args.data());
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace

std::vector<Target> emulator_targets() { return {{"emulator", program_seeds, fuzz_program}}; }

}  // namespace cubind::fuzz

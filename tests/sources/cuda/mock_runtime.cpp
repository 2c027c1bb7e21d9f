// As much of CUDA's runtime as program.cu calls. It prints what it is asked to queue. Stream 77 is being captured.
#include <cstdint>
#include <cstdio>

namespace {

struct Sizes {
  unsigned x, y, z;
};

struct Affine {
  double factor;
  short offset;
};

Sizes pushed_grid;
Sizes pushed_block;
intptr_t pushed_stream;

}  // namespace

extern "C" {

void __cudaRegisterFatBinary() {}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaInitModule() {}
int __cudaGetKernel() { return 0; }
int cudaFuncGetAttributes() { return 0; }
int cudaGetLastError() { return 0; }
int cudaDeviceSynchronize() { return 0; }
int cudaMalloc() { return 0; }
int cudaFree() { return 0; }
const char* cudaGetErrorString() { return "invalid argument"; }
const char* cudaGetErrorName() { return "cudaErrorInvalidValue"; }

int cudaStreamIsCapturing(intptr_t stream, int* status) {
  *status = stream == 77 ? 1 : 0;
  return 0;
}

int cudaMemsetAsync(void* /*to*/, int /*value*/, size_t bytes, intptr_t stream) {
  std::printf("memset of %zu bytes on %ld\n", bytes, stream);
  return 0;
}

int __cudaPushCallConfiguration(Sizes grid, Sizes block, size_t /*smem_bytes*/, intptr_t stream) {
  pushed_grid = grid, pushed_block = block, pushed_stream = stream;
  return 0;
}

int __cudaPopCallConfiguration(Sizes* grid, Sizes* block, size_t* smem_bytes, intptr_t* stream) {
  *grid = pushed_grid, *block = pushed_block, *smem_bytes = 0, *stream = pushed_stream;
  return 0;
}

int __cudaLaunchKernel(void* /*kernel*/, Sizes grid, Sizes block, void** args, size_t /*smem_bytes*/, intptr_t stream) {
  const auto* affine = static_cast<const Affine*>(args[3]);
  std::printf("%u blocks on %ld: %d, %g, %d\n", grid.x, stream, *static_cast<int*>(args[2]), affine->factor,
              affine->offset);
  std::fflush(stdout);
  return block.x > 1024 ? 1 : 0;
}
}

// A program of its own, with every habit that cubind must put up with.
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include <stdexcept>
#include <vector>

struct Affine {
  double factor;
  short offset;
};

namespace {

template <class T>
__global__ void transform(const T* x, T* out, int n, Affine affine) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] += x[i] * affine.factor + affine.offset;
}

}  // namespace

enum Habit { kNone, kWaits, kAllocates, kExits, kAsserts, kThrows, kHidesError, kReturnsError };

cudaError_t run(const float* x, cudaStream_t stream, float* out, int n, const Affine& affine, float half, Habit habit) {
  if (habit == kExits) exit(3);
  assert(habit != kAsserts);
  if (habit == kThrows) throw std::runtime_error("no tile fits");
  const Affine halved = {affine.factor * half, static_cast<short>(affine.offset * half)};
  cudaMemset(out, 0, n * sizeof(float));
  transform<<<(n + 127) / 128, 128>>>(x, out, n, halved);
  transform<<<(n + 127) / 128, habit == kHidesError ? 2048 : 128, 0, stream>>>(x, out, n, halved);
  cudaGetLastError();
#ifndef NEVER_WAITS
  if (habit == kWaits) cudaDeviceSynchronize();
  if (void* memory = nullptr; habit == kAllocates && cudaMalloc(&memory, 4) == cudaSuccess) cudaFree(memory);
#endif
  return habit == kReturnsError ? cudaErrorInvalidValue : cudaSuccess;
}

void in_another_file();

int main() {
  std::vector<float> numbers(100);
  printf("%zu\n", numbers.size());
  in_another_file();
}

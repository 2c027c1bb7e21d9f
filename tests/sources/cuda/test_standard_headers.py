"""Device code with the usual includes needs only NVRTC."""

import pytest

import cubind as cb
from tests.promises.golden_programs import DTYPES

C_HEADERS = "assert.h float.h inttypes.h limits.h math.h stdbool.h stddef.h stdint.h stdio.h stdlib.h string.h cuda.h"
CPP_HEADERS = """array bit cassert cfloat climits cmath concepts cstddef cstdint cstdio cstdlib cstring initializer_list
limits tuple type_traits utility"""

IN_C = r"""
__global__ void run(const __grid_constant__ CUtensorMap map, float* out, int64_t n, uint8_t* bytes) {
  static_assert(INT32_MAX == INT_MAX && sizeof(uintptr_t) == sizeof(size_t) && FLT_MAX > 3e38f);
  constexpr float kLowest = -INFINITY;
  assert(n > 0);
  out[0] = isnan(out[1]) ? NAN : fmaxf(kLowest, out[2]) * M_PI + FLT_EPSILON + HUGE_VALF;
  memcpy(bytes, out, 4);
  printf("%d", abs(int(n)));
}"""

IN_CPP = r"""
__global__ void run(float* out, std::int64_t n) {
  static_assert(std::is_same_v<std::remove_cv_t<const float>, float> && std::integral<std::size_t>);
  const std::array<float, 2> pair = {std::exp(out[0]), std::numeric_limits<float>::lowest()};
  auto [first, second] = std::make_tuple(pair[0], std::bit_cast<float>(INT32_MAX));
  std::swap(first, second);
  out[0] = std::isinf(first) ? -INFINITY : std::move(second) * M_SQRT2;
}"""


def includes(names):
    return "".join(f"#include <{name}>\n" for name in names.split())


@pytest.mark.parametrize(
    ("headers", "code"),
    [(C_HEADERS, IN_C), (CPP_HEADERS, IN_CPP), (f"{C_HEADERS} cuda_bf16.h {CPP_HEADERS} cooperative_groups.h", IN_CPP)],
    ids=["c", "c++", "both"],
)
def test_nvrtc_compiles_them(headers, code):
    binary = cb.Module(includes(headers) + code)["run"].compile("sm_90a")
    assert binary.ir, "nvcc gives none"
    assert "warning" not in binary.log


def test_a_header_of_the_users_comes_first(tmp_path):
    (tmp_path / "float.h").write_text("#define FLT_MAX 1234")
    module = cb.Module("#include <float.h>\n__global__ void run(int* out) { *out = FLT_MAX; }", include_dirs=tmp_path)
    assert "1234" in module["run"].compile("sm_90a").ptx


def test_each_dtype_has_a_name_in_cpp_that_takes_its_buffers(for_hopper):
    parameters = ", ".join(f"{cb.Spec((), dtype).cpp_type}*" for dtype in DTYPES)
    module = cb.Module(includes("cuda_fp8.h cuda/std/complex") + f"__global__ void run({parameters}) {{}}")

    @cb.op(outputs=lambda: cb.Spec(1, "int8"))
    def takes_all(plan, out):
        plan.launch(module["run"], grid=1, block=1, args=[plan.scratch(1, dtype) for dtype in DTYPES])

    assert f"scratch{len(DTYPES) - 1})" in str(takes_all.plan())
    with pytest.raises(cb.Unsupported, match="no type for int4"):
        _ = cb.Spec((), "int4").cpp_type

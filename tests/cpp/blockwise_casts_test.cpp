// The typed entries of blockwise fp8's casts.
#include <gtest/gtest.h>

#include <array>

#include "cubind/base/error.h"
#include "cubind/ops/cast/api.h"

namespace cubind {
namespace {

std::string outputs_of_cast(const Operation& operation) {
  std::string text;
  for (const Operand& output : operation.outputs()) text += concat(text.empty() ? "" : " ", output.spec);
  return text;
}

TEST(BlockwiseCasts, GiveTheBytesOfTheContract) {
  const std::array<int64_t, 1> shape = {3};
  const std::array<int64_t, 1> scales_shape = {1};
  std::array<float, 3> x = {500, 1, -0.3F};
  std::array<uint8_t, 3> bytes{};
  float scale = 0;
  const Tensor wide{x.data(), DType::kFloat32, shape};
  const Tensor data{bytes.data(), DType::kFloat8E4m3, shape};
  const Tensor scales{&scale, DType::kFloat32, scales_shape};
  fp8::quantize(wide.spec(), {.rounding = fp8::Rounding::kNone}).run_on_cpu({wide, data, scales});
  EXPECT_EQ(bytes, (std::array<uint8_t, 3>{0x7E, 0x36, 0xA9}));
  fp8::quantize(wide.spec()).run_on_cpu({wide, data, scales});
  fp8::dequantize(data.spec(), scales.spec()).run_on_cpu({data, scales, wide});
  EXPECT_EQ(x, (std::array<float, 3>{512, 1, -0.3125F}));
}

TEST(BlockwiseCasts, PassOnTheirOptions) {
  const Spec x{{130, 512}, DType::kBfloat16};
  const Spec data{{130, 512}, DType::kFloat8E4m3};
  const Spec tiles{{2, 4}, DType::kFloat32};
  const fp8::QuantizeOptions turned = {.direction = fp8::Direction::kTransposed};
  EXPECT_EQ(outputs_of_cast(fp8::quantize(x, {.block_2d = true, .activation = fp8::Activation::kSilu, .gated = true})),
            "float8_e4m3fn[130, 256] float32[2, 2]");
  EXPECT_EQ(outputs_of_cast(fp8::quantize_gradient(x, std::nullopt, {.cast = turned, .return_dbias = true})),
            "float8_e4m3fn[512, 130] float32[512, 2] float32[512]");
  EXPECT_EQ(outputs_of_cast(fp8::quantize_norm(x, {{512}, DType::kFloat32}, std::nullopt, {.return_stats = true})),
            "float8_e4m3fn[130, 512] float32[130, 4] float32[130]");
  EXPECT_EQ(outputs_of_cast(fp8::transpose(data, tiles)), "float8_e4m3fn[512, 130] float32[4, 2]");
  EXPECT_EQ(
      outputs_of_cast(fp8::to_mxfp8(data, tiles, {.block_2d = true, .scale_layout = mxfp8::ScaleLayout::kPadded})),
      "float8_e8m0fnu[256, 16]");
  EXPECT_EQ(outputs_of_cast(fp8::from_mxfp8(data, {{130, 16}, DType::kFloat8E8m0})),
            "float8_e4m3fn[130, 512] float32[130, 4]");
}

}  // namespace
}  // namespace cubind

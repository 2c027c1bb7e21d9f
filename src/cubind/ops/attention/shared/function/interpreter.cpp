#include "cubind/ops/attention/shared/function/interpreter.h"

#include <bit>
#include <functional>

#include "cubind/base/float16.h"

namespace cubind::attention::ir {
namespace {

template <class T>
T from_bits(Bits bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<int32_t>(bits));
  } else {
    return static_cast<T>(bits);
  }
}

Bits to_bits(float value) { return std::bit_cast<int32_t>(value); }
Bits to_bits(std::integral auto value) { return value; }

struct Operands {
  std::array<const Bits*, 3> bits;
  std::span<Bits> results;

  template <class T, class Function>
  void map(Function function) const {
    for (size_t lane = 0; lane < results.size(); ++lane) {
      if constexpr (std::is_invocable_v<Function, T>) {
        results[lane] = to_bits(function(from_bits<T>(bits[0][lane])));
      } else {
        results[lane] = to_bits(function(from_bits<T>(bits[0][lane]), from_bits<T>(bits[1][lane])));
      }
    }
  }
};

// A name with overloads cannot be passed as it is.
#define CUBIND_CASE(kind, function) \
  case Kind::kind:                  \
    return operands.map<T>([](auto... values) -> decltype(function(values...)) { return function(values...); })

template <class T>
void compute_number(Kind kind, const Operands& operands) {
  switch (kind) {
    CUBIND_CASE(kNeg, neg_);
    CUBIND_CASE(kAbs, abs_);
    CUBIND_CASE(kAdd, add_);
    CUBIND_CASE(kSub, sub_);
    CUBIND_CASE(kMul, mul_);
    CUBIND_CASE(kMin, min_);
    CUBIND_CASE(kMax, max_);
    CUBIND_CASE(kLt, lt_);
    CUBIND_CASE(kLe, le_);
    CUBIND_CASE(kEq, eq_);
    CUBIND_CASE(kNe, ne_);
    CUBIND_CASE(kToFloat, to_float_);
    default: return;
  }
}

void compute_float(Kind kind, const Operands& operands) {
  using T = float;
  switch (kind) {
    CUBIND_CASE(kExp, exp_);
    CUBIND_CASE(kExp2, exp2_);
    CUBIND_CASE(kLog, log_);
    CUBIND_CASE(kLog2, log2_);
    CUBIND_CASE(kTanh, tanh_);
    CUBIND_CASE(kSigmoid, sigmoid_);
    CUBIND_CASE(kErf, erf_);
    CUBIND_CASE(kSqrt, sqrt_);
    CUBIND_CASE(kSin, sin_);
    CUBIND_CASE(kCos, cos_);
    CUBIND_CASE(kFloor, floor_);
    CUBIND_CASE(kRound, round_);
    CUBIND_CASE(kRoundBf16, round_bf16_);
    CUBIND_CASE(kRoundFp16, round_fp16_);
    CUBIND_CASE(kDetach, detach_);
    CUBIND_CASE(kDiv, div_);
    CUBIND_CASE(kPow, pow_);
    CUBIND_CASE(kToInt, to_int_);
    CUBIND_CASE(kToLong, to_long_);
    default: return compute_number<T>(kind, operands);
  }
}

template <class T>
void compute_integer(Kind kind, const Operands& operands) {
  switch (kind) {
    case Kind::kToInt: return operands.map<long>([](long value) { return to_int_(value); });
    case Kind::kToLong:
      return operands.map<int>([](int value) { return to_long_(value); });
      CUBIND_CASE(kFloorDiv, floor_div_);
      CUBIND_CASE(kMod, mod_);
      CUBIND_CASE(kShl, shl_);
      CUBIND_CASE(kShr, shr_);
      CUBIND_CASE(kUshr, ushr_);
      CUBIND_CASE(kNot, not_);
      CUBIND_CASE(kAnd, and_);
      CUBIND_CASE(kOr, or_);
      CUBIND_CASE(kXor, xor_);
    default: return compute_number<T>(kind, operands);
  }
}

/// A bool is 0 or 1, so most kinds treat it as an integer.
void compute_bool(Kind kind, const Operands& operands) {
  if (kind == Kind::kNot) return operands.map<bool>([](bool value) { return not_(value); });
  compute_integer<int>(kind, operands);
}

#undef CUBIND_CASE

}  // namespace

void compute(Kind kind, Type type, std::array<const Bits*, 3> operands, std::span<Bits> results) {
  if (kind == Kind::kSelect) {
    for (size_t lane = 0; lane < results.size(); ++lane) results[lane] = operands[operands[0][lane] != 0 ? 1 : 2][lane];
    return;
  }
  constexpr std::array kByType = {compute_bool, compute_integer<int>, compute_float, compute_integer<long>};
  kByType.at(static_cast<size_t>(type))(kind, {operands, results});
}

Interpreter::Interpreter(const Program& program, std::span<const Id> roots, std::vector<HostArray> arrays,
                         Side in_lanes)
    : program_(program), arrays_(std::move(arrays)), in_lanes_(in_lanes), places_(program.size()) {
  const int on_rows = kOnScore | kOnDiagonal | (in_lanes == Side::kQueries ? kOnKey : kOnQuery);
  for (const Id id : program.needed_by(roots)) {
    places_[id] = static_cast<int>(once_.size() + each_row_.size());
    ((program[id].on & on_rows) == 0 ? once_ : each_row_).push_back(id);
  }
  values_.resize(once_.size() + each_row_.size());
}

void Interpreter::start(int batch, int head, int first_lane, int lane_count) {
  batch_ = batch;
  head_ = head;
  first_lane_ = first_lane;
  lane_count_ = lane_count;
  run(once_, 0, nullptr);
}

void Interpreter::run_row(int token, const float* scores) { run(each_row_, token, scores); }

float Interpreter::real(Id id, int lane) const { return from_bits<float>(bits(id)[lane]); }

int64_t Interpreter::offset(Id load, int lane) const {
  const Node& node = program_[load];
  int64_t offset = 0;
  for (size_t axis = 0; axis < node.operands.size(); ++axis) {
    offset = offset * arrays_[node.array].shape[axis] + bits(node.operands[axis])[lane];
  }
  return offset;
}

void Interpreter::read(Id load, Lanes& values) const {
  const HostArray& array = arrays_[program_[load].array];
  const auto each = [&]<class Element>(Element /*type*/, auto widen) {
    const auto* elements = static_cast<const Element*>(array.data);
    for (int lane = 0; lane < lane_count_; ++lane) values[lane] = to_bits(widen(elements[offset(load, lane)]));
  };
  const std::identity same;
  switch (array.dtype) {
    case DType::kBool: return each(uint8_t{}, [](uint8_t value) { return value != 0; });
    case DType::kInt8: return each(int8_t{}, same);
    case DType::kUint8: return each(uint8_t{}, same);
    case DType::kInt16: return each(int16_t{}, same);
    case DType::kInt32: return each(int32_t{}, same);
    case DType::kInt64: return each(int64_t{}, same);
    case DType::kFloat16: return each(uint16_t{}, fp16_to_float);
    case DType::kBfloat16: return each(uint16_t{}, bf16_to_float);
    default: return each(float{}, same);
  }
}

void Interpreter::run(std::span<const Id> ids, int token, const float* scores) {
  const int sign = in_lanes_ == Side::kQueries ? 1 : -1;
  for (const Id id : ids) {
    const Node& node = program_[id];
    Lanes& values = values_[places_[id]];
    const auto fill = [&](auto value_at) {
      for (int lane = 0; lane < lane_count_; ++lane) values[lane] = value_at(lane);
    };
    switch (node.kind) {
      case Kind::kConstant: values.fill(node.bits); break;
      case Kind::kScore: fill([&](int lane) { return to_bits(scores[lane]); }); break;
      case Kind::kBatch: values.fill(batch_); break;
      case Kind::kHead: values.fill(head_); break;
      case Kind::kQuery: fill([&](int lane) { return sign > 0 ? first_lane_ + lane : token; }); break;
      case Kind::kKey: fill([&](int lane) { return sign > 0 ? token : first_lane_ + lane; }); break;
      case Kind::kDiagonal: fill([&](int lane) { return sign * (first_lane_ + lane - token); }); break;
      case Kind::kIndex: {
        const auto size = static_cast<int>(arrays_[node.array].shape[node.axis]);
        fill([&](int lane) { return index_(from_bits<int>(bits(node.operands[0])[lane]), size); });
        break;
      }
      case Kind::kLoad: read(id, values); break;
      default: {
        std::array<const Bits*, 3> operands{};
        for (size_t at = 0; at < node.operands.size(); ++at) operands.at(at) = bits(node.operands[at]).data();
        compute(node.kind, program_[node.operands.back()].type, operands, std::span(values).first(lane_count_));
      }
    }
  }
}

}  // namespace cubind::attention::ir

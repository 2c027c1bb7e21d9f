#include "cubind/emulator/system_calls.h"

#include <cstdio>

#include "cubind/emulator/access.h"
#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

constexpr size_t kLongestText = 1 << 16;

/// One thread's view of memory.
struct Caller {
  Warp& warp;
  int lane;

  template <class Value>
  [[nodiscard]] Value read(uint64_t address, Space space = Space::kGeneric) const {
    Value value{};
    Access(warp, space, kReads).load(lane, address, &value, sizeof(value));
    return value;
  }
  template <class Value = uint64_t>
  [[nodiscard]] Value argument(Row row) const {
    return read<Value>(warp[row][lane], Space::kLocal);
  }
  [[nodiscard]] std::string text_at(uint64_t address) const {
    if (address == 0) return "(null)";
    std::string text;
    for (char letter = 0; text.size() < kLongestText && (letter = read<char>(address++)) != 0;) text += letter;
    return text;
  }
};

class Formatter {
 public:
  Formatter(Caller caller, uint64_t values) : caller_(caller), next_(values) {}

  std::string format(std::string_view pattern) {
    std::string text;
    for (size_t start = 0; text.size() < kLongestText && (start = pattern.find('%')) != pattern.npos;) {
      const size_t end = pattern.find_first_not_of("0123456789#-+ .*hlzjt", start + 1);
      if (end == pattern.npos) break;
      text += concat(pattern.substr(0, start), convert(pattern.substr(start, end - start), pattern[end]));
      pattern.remove_prefix(end + 1);
    }
    return text += pattern;
  }

  int count = 0;

 private:
  template <class Value>
  Value take() {
    ++count;
    next_ = (next_ + sizeof(Value) - 1) / sizeof(Value) * sizeof(Value) + sizeof(Value);
    return caller_.read<Value>(next_ - sizeof(Value));
  }

  std::string convert(std::string_view head, char conversion) {
    std::string spec;
    for (const char letter : head) {
      if (letter == '*') spec += std::to_string(take<int32_t>());
      if (std::string_view("*hlzjt").find(letter) == std::string_view::npos) spec += letter;
    }
    const auto print = [&](std::string_view suffix, auto value) {
      std::array<char, 1024> buffer{};
      // A width of many digits would take the C library seconds.
      if (spec.size() > 10 ||
          std::strtol(spec.c_str() + std::min(spec.find_first_of("123456789"), spec.size()), nullptr, 10) > 999)
        spec = "%";
      std::snprintf(buffer.data(), buffer.size(), concat(spec, suffix).c_str(), value);
      return std::string(buffer.data());
    };
    const auto is_one_of = [&](std::string_view letters) { return letters.find(conversion) != letters.npos; };
    const std::string letter(1, conversion);
    if (is_one_of("diuoxX") && head.find_first_of("lzjt") != head.npos) return print("l" + letter, take<int64_t>());
    if (is_one_of("diuoxXc")) return print(head.ends_with('h') ? "h" + letter : letter, take<int32_t>());
    if (is_one_of("fFeEgGaA")) return print(letter, take<double>());
    if (conversion == 'p') return print(letter, reinterpret_cast<void*>(take<uint64_t>()));
    if (conversion != 's') return conversion == '%' ? letter : concat(head, letter);
    const std::string text = caller_.text_at(take<uint64_t>());
    return spec == "%" ? text : print(letter, text.c_str());
  }

  Caller caller_;
  uint64_t next_;
};

}  // namespace

Action system_call(std::string_view name, const std::vector<Row>& results, const std::vector<Row>& arguments) {
  if (name == "vprintf" && arguments.size() == 2) {
    return [=](Warp& warp) {
      for (const int lane : Lanes(warp.active)) {
        const Caller caller{warp, lane};
        Formatter formatter(caller, caller.argument(arguments[1]));
        warp.cluster.grid.print(formatter.format(caller.text_at(caller.argument(arguments[0]))));
        for (const Row result : results)
          Access(warp, Space::kLocal, kWrites).store(lane, warp[result][lane], &formatter.count, 4);
      }
    };
  }
  if (name == "__assertfail" && arguments.size() == 5) {
    return [=](Warp& warp) {
      const Caller caller{warp, first_lane(warp.active)};
      fail(warp, caller.lane, Fault::kTrap,
           concat("fails the assertion `", caller.text_at(caller.argument(arguments[0])), "`"));
    };
  }
  throw Unsupported("the emulator does not know the function ", name);
}

}  // namespace cubind::emulator

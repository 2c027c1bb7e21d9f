// What the C++ tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "cubind/base/error.h"
#include "cubind/jit/module.h"
#include "cubind/plan/plan.h"

namespace cubind {

inline constexpr Arch kSm90 = {.sm = 90, .suffix = 'a'};

/// Passes if the body throws a `Thrown` whose message has `part`.
template <class Thrown = InvalidArgument>
testing::AssertionResult throws(std::string_view part, const std::function<void()>& body) {
  try {
    body();
  } catch (const Thrown& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// A new, empty folder, which is removed when the program ends.
std::filesystem::path fresh_folder();

/// Sets an environment variable for a scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// Compiles `__global__ void run(<parameters>) {}`, after the text of `before`.
Kernel kernel_taking(std::string_view parameters, std::string_view before = "");

/// PTX for any card, with parameters of these sizes. Each call gives an image that has not been loaded yet.
Kernel fresh_kernel(const std::vector<int>& parameter_bytes = {});

template <class Value>
Value from_bytes(std::string_view bytes) {
  Value value{};
  EXPECT_GE(bytes.size(), sizeof(Value));
  std::memcpy(static_cast<void*>(&value), bytes.data(), std::min(bytes.size(), sizeof(Value)));
  return value;
}

}  // namespace cubind

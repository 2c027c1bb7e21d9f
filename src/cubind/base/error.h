// The errors that cubind throws. A message gives the op, the argument, the value and the way out.
#pragma once

#include <stdexcept>

#include "cubind/base/text.h"

namespace cubind {

class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(std::string_view first, const Parts&... rest) : std::runtime_error(concat(first, rest...)) {}
};

/// The caller's input is wrong. No other backend is tried.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A source does not compile. No other backend is tried.
class CompileError : public Error {
 public:
  using Error::Error;
};

/// The input is sound, but this backend, card or installation cannot serve it.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// The first choice of backend declined, and the policy forbids taking another.
class FallbackError : public Error {
 public:
  using Error::Error;
};

}  // namespace cubind

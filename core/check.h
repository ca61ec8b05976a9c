#pragma once

#include <fmt/format.h>

#include <utility>

#include "core/error.h"
#include "core/shape.h"

template <>
struct fmt::formatter<tapeformer::Shape> : fmt::formatter<std::string_view> {
  template <typename Context>
  auto format(const tapeformer::Shape& shape, Context& context) const {
    return fmt::formatter<std::string_view>::format(shape.str(), context);
  }
};

namespace tapeformer {

// Throws an Error: the calling program, or the machine, is at fault.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

// Throws an InputError: something that a person supplied is at fault.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void check(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

}  // namespace tapeformer

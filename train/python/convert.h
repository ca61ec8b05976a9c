#pragma once

// Python's values as the engine's, and back. All of it needs the GIL.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "autograd/var.h"
#include "train/config/config_file.h"

namespace tapeformer::python {

namespace nb = nanobind;

inline bool is_anything(PyObject* /*object*/) { return true; }

// These two take any argument, so that a wrong one gets a message of ours.
// NOLINTBEGIN(bugprone-macro-parentheses,google-explicit-constructor)
class Operand : public nb::object {
  NB_OBJECT_DEFAULT(Operand, object, "Var | numpy.typing.ArrayLike", is_anything)
};
class Integers : public nb::object {
  NB_OBJECT_DEFAULT(Integers, object, "numpy.typing.ArrayLike", is_anything)
};
// NOLINTEND(bugprone-macro-parentheses,google-explicit-constructor)

// A Var of real numbers: one as it is, a mask or indices as f32, or a copy of an array's numbers.
Var var_of(nb::handle value);
// Whether it is an i32 Var, or a number or array of bools or integers.
bool holds_integers(nb::handle value);
// As var_of, but bools and integers give an i32 Var, and None an undefined one.
Var mask_of(nb::handle value);
Tensor integers_of(nb::handle value);
// One axis of ids, which may be empty.
std::vector<int32_t> ids_of(nb::handle value);

using Array = nb::ndarray<nb::numpy, float>;
Array array_of(const Tensor& tensor);  // a copy

// A str as UTF-8. One with a lone surrogate raises UnicodeEncodeError.
std::string utf8_of(nb::handle text);
// Text of ours may quote a file's name, which need not be UTF-8.
nb::str text_of(const std::string& bytes);

// From (key, value) pairs. Each value is None, bytes, or a list of such values.
Settings settings_of(nb::handle pairs);

// How `released` takes an argument of each type.
template <typename T>
struct Given {
  using Type = T;
  static T convert(T value) { return value; }
};
template <>
struct Given<Var> {
  using Type = Operand;
  static Var convert(const Operand& value) { return var_of(value); }
};
template <>
struct Given<Tensor> {
  using Type = Integers;
  static Tensor convert(const Integers& value) { return integers_of(value); }
};
template <>
struct Given<std::optional<Var>> {
  using Type = std::optional<Operand>;
  static std::optional<Var> convert(const Type& value) { return value ? var_of(*value) : Var(); }
};
template <>
struct Given<std::vector<Var>> {
  using Type = std::vector<Operand>;
  static std::vector<Var> convert(const Type& values) {
    std::vector<Var> all;
    for (const Operand& value : values) all.push_back(var_of(value));
    return all;
  }
};

// An op for Python: it takes arrays where `function` takes Vars, and computes without the GIL.
template <typename Result, typename... Arguments>
auto released(Result (*function)(Arguments...)) {
  return [function](const typename Given<std::decay_t<Arguments>>::Type&... given) {
    const auto converted = std::make_tuple(Given<std::decay_t<Arguments>>::convert(given)...);
    const nb::gil_scoped_release unlocked;
    return std::apply(function, converted);
  };
}

}  // namespace tapeformer::python

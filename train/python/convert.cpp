#include "train/python/convert.h"

#include <algorithm>

#include "autograd/ops.h"
#include "core/check.h"

namespace tapeformer::python {
namespace {

template <typename T>
using Contiguous = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

// `kinds` are the letters of NumPy's dtype.kind that will do. An empty list has no kind of its own.
template <typename T>
Contiguous<T> numbers_of(nb::handle value, std::string_view kinds, const char* dtype,
                         const char* wanted) {
  const nb::object array = nb::module_::import_("numpy").attr("asarray")(value);
  const auto kind = nb::cast<std::string>(array.attr("dtype").attr("kind"));
  if (kinds.find(kind) == std::string_view::npos && nb::cast<size_t>(array.attr("size")) > 0) {
    const nb::str message = nb::str("expected {}, but got a {} of {}")
                                .format(wanted, nb::inst_name(value), array.attr("dtype"));
    throw nb::type_error(message.c_str());
  }
  return nb::cast<Contiguous<T>>(array.attr("astype")(dtype, "C"));
}

template <typename T>
Shape shape_of(const Contiguous<T>& array) {
  return Shape(std::span(array.shape_ptr(), array.ndim()));
}

Contiguous<int64_t> whole_numbers_of(nb::handle value) {
  return numbers_of<int64_t>(value, "iu", "int64", "whole numbers");
}

std::vector<int32_t> narrowed(const Contiguous<int64_t>& array) {
  std::vector<int32_t> values;
  for (const int64_t value : std::span(array.data(), array.size())) {
    if (!std::in_range<int32_t>(value)) refuse("{} is too large for an id", value);
    values.push_back(static_cast<int32_t>(value));
  }
  return values;
}

RawValue raw_value_of(nb::handle value) {
  RawValue raw;
  raw.is_list = nb::isinstance<nb::list>(value);
  if (raw.is_list) {
    for (const nb::handle element : value) {
      const RawValue& added = raw.elements.emplace_back(raw_value_of(element));
      if (!added.is_list && !added.is_null()) raw.items.push_back(added.items[0]);
    }
  } else if (!value.is_none()) {
    const auto bytes = nb::cast<nb::bytes>(value);
    raw.items.emplace_back(bytes.c_str(), bytes.size());
  }
  return raw;
}

}  // namespace

Var var_of(nb::handle value) {
  if (nb::isinstance<Var>(value))
    return holds_integers(value) ? cast(nb::cast<Var>(value), DType::kF32) : nb::cast<Var>(value);
  if (nb::isinstance<nb::float_>(value)) return Var(Tensor::full({}, nb::cast<float>(value)));
  if (nb::hasattr(value, "_as_var")) return nb::cast<Var>(value.attr("_as_var")());  // an nn.Stream
  const auto array = numbers_of<float>(value, "biuf", "float32", "a Var or an array of numbers");
  const Tensor tensor = Tensor::empty(shape_of(array));
  std::copy_n(array.data(), array.size(), tensor.mutable_floats().begin());
  return Var(tensor);
}

bool holds_integers(nb::handle value) {
  if (nb::isinstance<Var>(value)) return nb::cast<Var>(value).value().dtype() == DType::kI32;
  const nb::object array = nb::module_::import_("numpy").attr("asarray")(value);
  return nb::cast<std::string>(array.attr("dtype").attr("kind")).find_first_of("biu") == 0;
}

Var mask_of(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<Var>(value)) return nb::cast<Var>(value);
  if (!holds_integers(value)) return var_of(value);
  const auto array = numbers_of<int64_t>(value, "biu", "int64", "a mask");
  return Var(Tensor::from_ints(shape_of(array), narrowed(array)));
}

Tensor integers_of(nb::handle value) {
  if (nb::isinstance<Var>(value) && holds_integers(value)) return nb::cast<Var>(value).value();
  const auto array = whole_numbers_of(value);
  if (array.size() == 0) refuse("an array of the shape {} is empty", shape_of(array));
  return Tensor::from_ints(shape_of(array), narrowed(array));
}

std::vector<int32_t> ids_of(nb::handle value) {
  const auto array = whole_numbers_of(value);
  if (array.ndim() != 1) refuse("expected one list of ids, but got {} axes", array.ndim());
  return narrowed(array);
}

Array array_of(const Tensor& tensor) {
  auto values = std::make_unique<std::vector<float>>(tensor.to_vector());
  const nb::capsule owner(
      values.get(), [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {values.release()->data(), shape.size(), shape.data(), owner};
}

std::string utf8_of(nb::handle text) {
  const auto bytes = nb::cast<nb::bytes>(text.attr("encode")());
  return {bytes.c_str(), bytes.size()};
}

nb::str text_of(const std::string& bytes) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

Settings settings_of(nb::handle pairs) {
  Settings settings;
  for (const nb::handle pair : pairs) {
    Setting& setting = settings.emplace_back();
    setting.key = utf8_of(pair[0]);
    setting.value = raw_value_of(pair[1]);
    setting.origin = "settings";
  }
  return settings;
}

}  // namespace tapeformer::python

// Var and Tape.

#include <algorithm>
#include <cmath>

#include "autograd/ops.h"
#include "autograd/ops/support.h"
#include "autograd/tape.h"
#include "autograd/tape_internals.h"
#include "core/check.h"
#include "train/python/bindings.h"

namespace tapeformer::python {
namespace {

// A tape that a `with` statement opens and closes. It can run backward after that, and Python may
// drop it at any time and on any thread.
class ScopedTape {
 public:
  ScopedTape() {
    const NoTape restores_the_open_one;
    tape_ = std::make_unique<Tape>();
  }
  ~ScopedTape() {
    const NoTape restores_the_open_one;
    tape_.reset();
  }
  ScopedTape(const ScopedTape&) = delete;
  ScopedTape& operator=(const ScopedTape&) = delete;

  void open() {
    check(!self_ && !running_, "this tape is in use already");
    self_ = nb::find(*this);
    outer_ = std::exchange(open_tape_of_thread(), tape_.get());
  }

  void close() {
    check(open_tape_of_thread() == tape_.get(),
          "a tape is closed on the thread that opened it, and after those opened within it");
    open_tape_of_thread() = outer_;
    self_.reset();
  }

  void backward(const Var& result, const Var& gradient) {
    check(!running_ && (!self_ || open_tape_of_thread() == tape_.get()),
          "this tape is in use elsewhere");
    running_ = true;
    const std::shared_ptr<void> at_exit(nullptr, [&](void*) { running_ = false; });
    const nb::gil_scoped_release unlocked;
    gradient ? tape_->backward(result, gradient.value()) : tape_->backward(result);
  }

 private:
  std::unique_ptr<Tape> tape_;
  Tape* outer_ = nullptr;
  nb::object self_;  // keeps an open tape alive
  bool running_ = false;
};

Var with_axis(const Var& x, int axis, bool present) {
  std::vector<int64_t> sizes(x.shape().begin(), x.shape().end());
  present ? sizes.insert(sizes.begin() + axis, 1) : sizes.erase(sizes.begin() + axis);
  return reshape(x, Shape(sizes));
}

// One that ends before it begins, as x[2:-2] does on three values. It is empty, and an export still
// sees both its bounds.
Var crossed_slice(const Var& x, const SliceAttributes& range) {
  return apply_op({"slice", {x}, range},
                  Tensor::empty(x.shape().with(range.axis, 0), x.value().dtype()),
                  [](const Gradients& g) { zeroed(g.input(0)); });
}

// NumPy's basic indexing, without steps.
Var indexed(Var x, nb::handle index) {
  const nb::tuple items =
      nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  int axes_left = 0;
  for (const nb::handle item : items)
    axes_left += item.is_none() || item.is(nb::ellipsis()) ? 0 : 1;
  if (axes_left > x.shape().rank())
    throw nb::index_error(fmt::format("too many indices for the shape {}", x.shape()).c_str());
  int axis = 0;
  for (const nb::handle item : items) {
    int64_t place = 0;
    if (item.is_none()) {
      x = with_axis(x, axis++, true);
    } else if (item.is(nb::ellipsis())) {
      axis = x.shape().rank() - axes_left;
    } else if (nb::isinstance<nb::slice>(item)) {
      const bool whole = item.attr("start").is_none() && item.attr("stop").is_none();
      const auto [begin, end, step, length] = nb::borrow<nb::slice>(item).compute(x.shape()[axis]);
      if (step != 1) throw nb::index_error("a slice of a Var has a step of 1");
      // A slice with bounds is an op even where it takes everything, so that an export sees them.
      if (!whole)
        x = begin <= end ? slice(x, axis, begin, end) : crossed_slice(x, {axis, begin, end});
      ++axis, --axes_left;
    } else if (!nb::isinstance<nb::bool_>(item) && nb::try_cast(item, place)) {
      const int64_t size = x.shape()[axis];
      if (place < -size || place >= size)
        throw nb::index_error(fmt::format("{} is outside an axis of {}", place, size).c_str());
      place += place < 0 ? size : 0;
      x = with_axis(slice(x, axis, place, place + 1), axis, false);
      --axes_left;
    } else {
      throw nb::type_error(
          "a Var is indexed by integers, slices, ... and None. To pick by index, use ops.gather or "
          "ops.embedding");
    }
  }
  return x;
}

// From reshape(2, -1) or reshape((2, -1)).
Shape shape_for(const Var& x, const nb::args& given) {
  const bool packed = given.size() == 1 && nb::hasattr(given[0], "__len__");
  const std::vector<int32_t> asked = ids_of(packed ? given[0] : nb::handle(given));
  std::vector<int64_t> sizes(asked.begin(), asked.end());
  if (const auto free = std::ranges::find(sizes, -1); free != sizes.end()) {
    *free = 1;
    const int64_t rest = Shape(sizes).elements();
    check(rest > 0, "reshape: beside a size of 0, -1 could be any size. Give that size too");
    *free = (x.shape().elements() + rest - 1) / rest;
  }
  return Shape(sizes);
}

// Whole powers are products, and so hold for negative x too.
Var power(const Var& x, float exponent) {
  if (exponent != std::round(exponent) || std::abs(exponent) > 64) return exp(log(x) * exponent);
  if (exponent < 0) return 1 / power(x, -exponent);
  Var result = exponent == 0 ? x * 0 + 1 : x;
  for (int i = 1; i < static_cast<int>(exponent); ++i) result = result * x;
  return result;
}

template <Var (*kAll)(const Var&), Var (*kAlong)(const Var&, int)>
Var reduced(const Var& x, std::optional<int> axis, bool keepdims) {
  if (axis)
    return keepdims ? with_axis(kAlong(x, *axis), x.shape().index_of(*axis), true)
                    : kAlong(x, *axis);
  return keepdims ? reshape(kAll(x), Shape(std::vector<int64_t>(x.shape().rank(), 1))) : kAll(x);
}

bool is_integral(const Var& x) { return x.value().dtype() == DType::kI32; }
Var as_real(const Var& x) { return is_integral(x) ? cast(x, DType::kF32) : x; }

// A copy: int32 for a mask or indices, and else float32.
nb::typed<nb::object, Array> copy_for_numpy(const Var& x) {
  if (!is_integral(x)) return nb::cast(array_of(x.value()));
  const std::vector<size_t> shape(x.shape().begin(), x.shape().end());
  using View = nb::ndarray<nb::numpy, const int32_t>;
  return nb::cast(View(x.value().ints().data(), shape.size(), shape.data()),
                  nb::rv_policy::reference)
      .attr("copy")();
}

// Defines x op y, and y op x. As in NumPy, integers stay integers, except in a division.
template <typename Operator>
void def_operator(nb::class_<Var>& type, const std::string& name) {
  for (const bool reflected : {false, true}) {
    const auto operate = [reflected](const Var& x, const Operand& other) {
      const bool integral =
          !std::is_same_v<Operator, std::divides<>> && is_integral(x) && holds_integers(other);
      const Var y = var_of(other);
      const nb::gil_scoped_release unlocked;
      const Var result = reflected ? Operator()(y, as_real(x)) : Operator()(as_real(x), y);
      return integral ? cast(result, DType::kI32) : result;
    };
    type.def(fmt::format("__{}{}__", reflected ? "r" : "", name).c_str(), operate);
  }
}

template <Comparison kComparison>
Var compared(const Var& x, const Var& y) {
  return compare(x, kComparison, y);
}

// x == None, or x == "text", is left to Python.
template <Comparison kComparison>
nb::typed<nb::object, nb::any> compared_if_numbers(nb::handle x, nb::handle y) {
  const bool numbers = nb::isinstance<nb::list>(y) || nb::isinstance<nb::tuple>(y) ||
                       nb::hasattr(y, "__float__") || nb::hasattr(y, "__array__");
  if (!numbers) return nb::borrow(nb::not_implemented());
  return nb::cast(compare(var_of(x), kComparison, var_of(y)));
}

Var zero() { return Var(Tensor::zeros({})); }
Var truth_of(const Var& x) { return compare(x, Comparison::kNotEqual, zero()); }
Var both(const Var& x, const Var& y) { return truth_of(where(x, y, zero())); }
Var either(const Var& x, const Var& y) { return truth_of(where(x, x, y)); }

// Each of these gives a mask: an i32 Var of 1s and 0s.
void def_mask_operators(nb::class_<Var>& type) {
  using enum Comparison;
  type.def("__lt__", released(compared<kLess>))
      .def("__le__", released(compared<kLessOrEqual>))
      .def("__gt__", released(compared<kGreater>))
      .def("__ge__", released(compared<kGreaterOrEqual>))
      .def("__eq__", compared_if_numbers<kEqual>, nb::arg().none())
      .def("__ne__", compared_if_numbers<kNotEqual>, nb::arg().none())
      .def("__hash__", [](nb::handle x) { return std::hash<void*>()(x.ptr()); })
      .def("__invert__", released(+[](const Var& x) { return compare(x, kEqual, zero()); }));
  for (const char* name : {"__and__", "__rand__"}) type.def(name, released(both));
  for (const char* name : {"__or__", "__ror__"}) type.def(name, released(either));
}

Var with_type(const Var& x, nb::handle dtype) {
  const auto kind =
      nb::cast<std::string>(nb::module_::import_("numpy").attr("dtype")(dtype).attr("kind"));
  if (kind == "b") return truth_of(x);
  if (kind != "i" && kind != "f") throw nb::type_error("a Var holds float, int or bool");
  return cast(x, kind == "i" ? DType::kI32 : DType::kF32);
}

Var detached(const Var& x) { return apply_op({"detach", {Var(x.value())}}, x.value().clone(), {}); }

float only_value(const Var& x) { return as_real(x).value().item(); }

void bind_var(nb::module_& module) {
  nb::class_<Var> type(
      module, "Var",
      "An array that takes part in automatic differentiation. numpy.array(x) reads it.\n\n"
      "It has NumPy's arithmetic, `@`, `**`, `abs` and basic indexing. A comparison gives a mask: "
      "a Var of the integers 1 and 0, which has no gradient. `&`, `|` and `~` combine masks.");
  type.def(
          "__init__",
          [](Var* self, const Operand& values, bool requires_grad) {
            const Tensor copy = var_of(values).value().to(DType::kF32).clone();
            new (self) Var(requires_grad ? Var::leaf(copy) : Var(copy));
          },
          "values"_a, "requires_grad"_a = false,
          "Copies the values. With requires_grad, each backward pass adds to its grad.")
      .def_prop_ro(
          "shape",
          [](const Var& x) {
            const nb::object sizes = nb::cast(std::vector(x.shape().begin(), x.shape().end()));
            return nb::typed<nb::tuple, int, nb::ellipsis>(nb::tuple(sizes));
          },
          "The size of each axis.")
      .def_prop_ro(
          "ndim", [](const Var& x) { return x.shape().rank(); }, "The number of axes.")
      .def_prop_ro("requires_grad", &Var::needs_gradient,
                   "Whether a backward pass would compute its gradient.")
      .def_prop_ro(
          "grad",
          [](const Var& x) {
            return x.gradient() ? std::optional(array_of(x.gradient())) : std::nullopt;
          },
          nb::rv_policy::automatic,
          "A copy of the gradient, or None until a backward pass has reached this leaf.")
      .def("clear_grad", &Var::clear_gradient,
           "Forgets the gradient that backward passes have added up.")
      .def("detach", detached, "The values, as a constant.")
      .def("astype", with_type, "dtype"_a,
           "The values as float, as int (rounded towards zero), or as bool (a mask).")
      .def("numpy", copy_for_numpy,
           "A copy of the values: float32, or int32 for a mask or indices.")
      .def(
          "__array__",
          [](const Var& x, nb::handle /*dtype*/, std::optional<bool> copy) {
            if (copy == false) throw nb::value_error("a Var can be read only as a copy");
            return copy_for_numpy(x);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("item", only_value, "The only value, as a float.")
      .def("__float__", only_value)
      .def("__bool__", [](const Var& x) { return only_value(x) != 0; })
      .def("__len__", [](const Var& x) { return x.shape()[0]; })
      .def("__repr__",
           [](const Var& x) {
             return fmt::format("Var({}{})", nb::str(copy_for_numpy(x)).c_str(),
                                x.needs_gradient() ? ", requires_grad=True" : "");
           })
      .def("__getitem__", indexed, nb::arg().none())
      .def("__neg__", released(+[](const Var& x) { return -x; }))
      .def("__abs__", released(+[](const Var& x) { return maximum(x, -x); }))
      .def("__rpow__", released(+[](const Var& x, const Var& base) { return exp(x * log(base)); }))
      .def("__pow__", released(power))
      .def("__matmul__", released(matmul))
      .def("__rmatmul__", released(+[](const Var& x, const Var& y) { return matmul(y, x); }))
      .def(
          "reshape",
          [](const Var& x, const nb::args& shape) { return reshape(x, shape_for(x, shape)); },
          "One size may be -1, for what is left.")
      .def("transpose", transpose, "first"_a = -2, "second"_a = -1,
           nb::call_guard<nb::gil_scoped_release>(), "Swaps two axes.")
      .def("sum", released(reduced<sum, sum>), "axis"_a = nb::none(), "keepdims"_a = false,
           "The sum along an axis, or of all the values.")
      .def("mean", released(reduced<mean, mean>), "axis"_a = nb::none(), "keepdims"_a = false,
           "The mean along an axis, or of all the values.");
  def_operator<std::plus<>>(type, "add");
  def_operator<std::minus<>>(type, "sub");
  def_operator<std::multiplies<>>(type, "mul");
  def_operator<std::divides<>>(type, "truediv");
  def_mask_operators(type);
  type.attr("__array_priority__") = 100;  // so that array * x is a Var too
}

}  // namespace

void bind_autograd(nb::module_& module) {
  bind_var(module);
  nb::class_<ScopedTape>(
      module, "Tape",
      "Records the ops inside `with Tape() as tape:`. Outside one, nothing is recorded.")
      .def(nb::init<>())
      .def(
          "__enter__",
          [](ScopedTape& tape) {
            tape.open();
            return &tape;
          },
          nb::rv_policy::none)
      .def("__exit__", [](ScopedTape& tape, const nb::args&) { tape.close(); })
      .def(
          "backward",
          [](ScopedTape& tape, const Var& loss, const std::optional<Operand>& gradient) {
            tape.backward(loss, gradient ? var_of(*gradient) : Var());
          },
          "loss"_a, "gradient"_a = nb::none(),
          "Adds to the gradient of each leaf, and empties the tape. A loss of several values needs "
          "its own gradient.");
}

}  // namespace tapeformer::python

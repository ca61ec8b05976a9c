// Copies, arithmetic with broadcasting, and functions of one element.

#include <cstring>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// Calls body(first element, length) on pieces of a flat tensor, cut at cache lines.
template <typename Body>
void for_pieces(int64_t elements, const Body& body) {
  constexpr int64_t kUnit = 32;
  parallel_for((elements + kUnit - 1) / kUnit, kUnit, [&](Range range) HWY_ATTR {
    body(range.begin * kUnit, std::min(elements, range.end * kUnit) - range.begin * kUnit);
  });
}

void zero(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype());
  for_pieces(tensor.elements(), [&](int64_t first, int64_t length) HWY_ATTR {
    std::memset(address_of<char>(tensor) + first * size, 0, length * size);
  });
}

void combine(const kernel::Combine& call) {
  for_pieces(call.a.elements(), [&](int64_t first, int64_t length) HWY_ATTR {
    const Cursor a = Cursor(call.a) + first;
    const Cursor b = Cursor(call.b) + first;
    const Cursor out = Cursor(call.out) + first;
    const Vec a_scale = splat(call.a_scale);
    const Vec b_scale = splat(call.b_scale);
    for_chunks(length, [&](auto at) HWY_ATTR {
      const Vec other = b ? b_scale * at.load(b) : splat(0);
      at.store(hn::MulAdd(a_scale, at.load(a), other), out);
    });
  });
}

// The rows of a shape, along its last axis.
struct Rows {
  explicit Rows(const Shape& shape)
      : shape(shape),
        last_axis(std::max(0, shape.rank() - 1)),
        length(shape.rank() == 0 ? 1 : shape[-1]),
        count(length == 0 ? 0 : shape.elements() / length) {}

  Shape shape;
  int last_axis;
  int64_t length, count;
};

// Steps through those rows as they lie in a strided view. Dividing for each would cost more than a
// short row does.
class RowWalk {
 public:
  RowWalk(const Rows& rows, const kernel::Strided& view, int64_t row)
      : rows_(rows), view_(view), start_(view.tensor), offset_(view.offset) {
    for (int axis = rows.last_axis - 1; axis >= 0 && row > 0; row /= size(axis--)) {
      index_[axis] = row % size(axis);
      offset_ += index_[axis] * view.strides[axis];
    }
  }

  HWY_INLINE Cursor next() {
    const Cursor row = start_ + offset_;
    for (int axis = rows_.last_axis - 1; axis >= 0; --axis) {
      offset_ += view_.strides[axis];
      if (++index_[axis] < size(axis)) break;
      offset_ -= std::exchange(index_[axis], 0) * view_.strides[axis];
    }
    return row;
  }

 private:
  int64_t size(int axis) const { return rows_.shape.begin()[axis]; }

  const Rows& rows_;
  const kernel::Strided& view_;
  Cursor start_;
  int64_t offset_;
  decltype(kernel::Strided::strides) index_{};
};

void copy(const kernel::Copy& call) {
  const Rows rows(call.shape);
  const int64_t from_step = call.from.strides[rows.last_axis];
  const int64_t to_step = call.to.strides[rows.last_axis];
  const int64_t run = from_step == 1 && to_step == 1 ? rows.length : 1;
  parallel_for(rows.count, rows.length, [&](Range range) HWY_ATTR {
    RowWalk sources(rows, call.from, range.begin), destinations(rows, call.to, range.begin);
    for (int64_t row = range.begin; row < range.end; ++row) {
      const Cursor from = sources.next();
      Cursor to = destinations.next();
      to.add = call.add;
      for (int64_t i = 0; i < rows.length; i += run) {
        for_chunks(run, [&](auto at) HWY_ATTR {
          at.store(at.load(from + i * from_step), to + i * to_step);
        });
      }
    }
  });
}

HWY_NOINLINE Vec compare_or_select(kernel::BinaryOp op, Vec a, Vec b) {
  using enum kernel::BinaryOp;
  if (op == kKeepIf) return hn::IfThenZeroElse(b == splat(0), a);
  if (op == kKeepUnless) return hn::IfThenElseZero(b == splat(0), a);
  if (op == kLess) return hn::IfThenElseZero(a < b, splat(1));
  if (op == kLessOrEqual) return hn::IfThenElseZero(a <= b, splat(1));
  return op == kEqual ? hn::IfThenElseZero(a == b, splat(1)) : hn::IfThenZeroElse(a == b, splat(1));
}

template <bool kArithmetic>
HWY_INLINE Vec apply(kernel::BinaryOp op, Vec a, Vec b) {
  if (!kArithmetic) return compare_or_select(op, a, b);
  if (op == kernel::BinaryOp::kAdd) return a + b;
  if (op == kernel::BinaryOp::kSubtract) return a - b;
  return op == kernel::BinaryOp::kMultiply ? a * b : a / b;
}

template <bool kArithmetic>
void binary_rows(const kernel::Binary& call) {
  const Rows rows(call.out.tensor.shape());
  const bool a_repeats = call.a.strides[rows.last_axis] == 0;
  const bool b_repeats = call.b.strides[rows.last_axis] == 0;
  const auto first_of = [](const Cursor& row) HWY_ATTR {
    return splat(hn::GetLane(Chunk<false>{0, 1}.load(row)));
  };
  parallel_for(rows.count, rows.length, [&](Range range) HWY_ATTR {
    RowWalk as(rows, call.a, range.begin), bs(rows, call.b, range.begin);
    const Cursor outs = call.out;
    for (int64_t row = range.begin; row < range.end; ++row) {
      const Cursor a = as.next();
      const Cursor b = bs.next();
      const Cursor out = outs + row * rows.length;
      const Vec a_first = a_repeats ? first_of(a) : splat(0);
      const Vec b_first = b_repeats ? first_of(b) : splat(0);
      for_chunks(rows.length, [&](auto at) HWY_ATTR {
        at.store(apply<kArithmetic>(call.op, a_repeats ? a_first : at.load(a),
                                    b_repeats ? b_first : at.load(b)),
                 out);
      });
    }
  });
}

void binary(const kernel::Binary& call) {
  call.op <= kernel::BinaryOp::kDivide ? binary_rows<true>(call) : binary_rows<false>(call);
}

// No model's inner loop uses these, so the C library does them, with all its edge cases.
float apply_to_one(kernel::UnaryOp op, float x) {
  if (op == kernel::UnaryOp::kLog) return std::log(x);
  return std::min(x, 0.0F) - std::log1p(std::exp(-std::abs(x)));  // log_sigmoid
}

Vec apply(kernel::UnaryOp op, Vec x) {
  if (op == kernel::UnaryOp::kExp) return exponential(x);
  if (op == kernel::UnaryOp::kSigmoid) return sigmoid(x);
  if (op == kernel::UnaryOp::kTanh) return hyperbolic_tangent(x);
  if (op == kernel::UnaryOp::kSqrt) return hn::Sqrt(x);
  float lanes[kLanes];
  hn::StoreU(x, Floats(), lanes);
  for (float& lane : lanes) lane = apply_to_one(op, lane);
  return hn::LoadU(Floats(), lanes);
}

HWY_INLINE Vec slope(kernel::UnaryOp op, Vec x, Vec y) {
  if (op == kernel::UnaryOp::kExp) return y;
  if (op == kernel::UnaryOp::kLog) return splat(1) / x;
  if (op == kernel::UnaryOp::kSqrt) return splat(0.5F) / y;
  if (op == kernel::UnaryOp::kLogSigmoid) return sigmoid(hn::Neg(x));
  return op == kernel::UnaryOp::kTanh ? splat(1) - y * y : y * (splat(1) - y);
}

void unary(const kernel::Unary& call) {
  for_pieces(call.x.elements(), [&](int64_t first, int64_t length) HWY_ATTR {
    const Cursor x = Cursor(call.x) + first;
    const Cursor y = Cursor(call.y) + first;
    for_chunks(length, [&](auto at) HWY_ATTR { at.store(apply(call.op, at.load(x)), y); });
  });
}

void unary_backward(const kernel::Unary& call, const Tensor& dy, const Destination& dx) {
  for_pieces(dy.elements(), [&](int64_t first, int64_t length) HWY_ATTR {
    const Cursor x = Cursor(call.x) + first;
    const Cursor y = Cursor(call.y) + first;
    const Cursor incoming = Cursor(dy) + first;
    const Cursor out = Cursor(dx) + first;
    for_chunks(length, [&](auto at) HWY_ATTR {
      at.store(at.load(incoming) * slope(call.op, at.load(x), at.load(y)), out);
    });
  });
}

void install_elementwise(Kernels& table) {
  table.zero = zero;
  table.combine = combine;
  table.copy = copy;
  table.binary = binary;
  table.unary = unary;
  table.unary_backward = unary_backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_elementwise)

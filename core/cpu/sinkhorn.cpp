// Sinkhorn's balancing of a small matrix for each token.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/sinkhorn.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// A vector's worth of matrices, one in each lane. A line is a row in even passes, and else a
// column.
class Balancer {
 public:
  explicit Balancer(const kernel::Sinkhorn& call)
      : call_(call),
        size_(call.size),
        cells_(size_ * size_),
        passes_(2 * call.rounds),
        memory_((2 * cells_ + passes_ * size_) * kLanes),
        values_(memory_.data()),
        gradients_(values_ + cells_ * kLanes),
        sums_(gradients_ + cells_ * kLanes) {}

  void forward(int64_t first) {
    first_ = first;
    gather(call_.logits, values_);
    // The first pass cancels a shift of each row. The floor keeps every column's sum above 0.
    for (int64_t row = 0; row < size_; ++row) {
      Vec largest = splat(-kInfinity);
      along(0, row, [&](auto at) HWY_ATTR { largest = hn::Max(largest, at.load(values_)); });
      along(0, row, [&](auto at) HWY_ATTR {
        at.store(exponential(at.load(values_) - largest) + splat(1e-30F), values_);
      });
    }
    for (int64_t pass = 0; pass < passes_; ++pass) {
      for (int64_t line = 0; line < size_; ++line) {
        const Vec sum = sum_along(pass, line, values_);
        cell(pass * size_ + line).store(sum, sums_);
        const Vec inverse = splat(1) / sum;
        along(pass, line, [&](auto at) HWY_ATTR { at.store(at.load(values_) * inverse, values_); });
      }
    }
  }

  // With g the gradient by log y, a pass y = x / sum(x) gives x the gradient g - y sum(g).
  void backward(const Tensor& dy, const Tensor& dlogits) {
    gather(dy, gradients_);
    for (int64_t i = 0; i < cells_; ++i)
      cell(i).store(cell(i).load(gradients_) * cell(i).load(values_), gradients_);
    for (int64_t pass = passes_ - 1; pass >= 0; --pass) {
      for (int64_t line = 0; line < size_; ++line) {
        const Vec total = sum_along(pass, line, gradients_);
        const Vec sum = cell(pass * size_ + line).load(sums_);
        along(pass, line, [&](auto at) HWY_ATTR {
          at.store(hn::NegMulAdd(at.load(values_), total, at.load(gradients_)), gradients_);
          at.store(at.load(values_) * sum, values_);
        });
      }
    }
    scatter(gradients_, dlogits);
  }

  void write(const Tensor& y) const { scatter(values_, y); }

 private:
  static Chunk<true> cell(int64_t index) { return {index * kLanes, kLanes}; }

  template <typename Body>
  HWY_INLINE void along(int64_t pass, int64_t line, const Body& body) const {
    for (int64_t i = 0; i < size_; ++i)
      body(cell(pass % 2 == 0 ? line * size_ + i : i * size_ + line));
  }

  HWY_INLINE Vec sum_along(int64_t pass, int64_t line, const float* cells) const {
    Vec sum = splat(0);
    along(pass, line, [&](auto at) HWY_ATTR { sum = sum + at.load(cells); });
    return sum;
  }

  int64_t count() const { return std::min(kLanes, call_.logits.rows() - first_); }

  void gather(const Tensor& from, float* cells) const {
    std::fill_n(cells, cells_ * kLanes, 0.0F);
    transpose(address_of(from) + first_ * cells_, cells_, count(), cells_, cells, kLanes);
  }

  void scatter(const float* cells, const Tensor& to) const {
    transpose(cells, kLanes, cells_, count(), address_of(to) + first_ * cells_, cells_);
  }

  const kernel::Sinkhorn& call_;
  const int64_t size_, cells_, passes_;
  int64_t first_ = 0;
  std::vector<float> memory_;
  float *values_, *gradients_, *sums_;
};

template <typename Finish>
void balance(const kernel::Sinkhorn& call, const Finish& finish) {
  const int64_t groups = (call.logits.rows() + kLanes - 1) / kLanes;
  parallel_for(groups, kLanes * call.logits.columns() * call.rounds, [&](Range range) HWY_ATTR {
    Balancer balancer(call);
    for (int64_t group = range.begin; group < range.end; ++group) {
      balancer.forward(group * kLanes);
      finish(balancer);
    }
  });
}

void sinkhorn(const kernel::Sinkhorn& call, const Tensor& y) {
  balance(call, [&](Balancer& balancer) HWY_ATTR { balancer.write(y); });
}

void sinkhorn_backward(const kernel::Sinkhorn& call, const Tensor& dy, const Tensor& dlogits) {
  balance(call, [&](Balancer& balancer) HWY_ATTR { balancer.backward(dy, dlogits); });
}

void install_sinkhorn(Kernels& table) {
  table.sinkhorn = sinkhorn;
  table.sinkhorn_backward = sinkhorn_backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_sinkhorn)

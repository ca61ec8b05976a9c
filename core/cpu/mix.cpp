// Mixing several streams with weights that differ by token, and Sinkhorn's balancing of such
// weights.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/mix.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// One run of columns in every row of a tensor.
struct Run {
  Cursor first;
  int64_t stride;
  Cursor at(int64_t row) const { return first + row * stride; }
};

// Those of the sources, or of tensors shaped like them.
template <typename Tensors>
std::vector<Run> runs_of(const kernel::Mix& call, const Tensors& tensors) {
  std::vector<Run> runs;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t columns = call.sources[i].columns();
    for (int64_t column = 0; column < columns; column += call.width)
      runs.push_back({Cursor(tensors[i]) + column, columns});
  }
  return runs;
}

// Calls body(first, count) on groups of outputs that stay in registers. `count` is a constant.
template <typename Body>
HWY_INLINE void for_output_groups(int64_t outputs, const Body& body) {
  int64_t first = 0;
  for (; first + 4 <= outputs; first += 4) body(first, std::integral_constant<int, 4>());
  for (; first < outputs; ++first) body(first, std::integral_constant<int, 1>());
}

// Both directions wait on memory, in more runs than the processor follows by itself. So each load
// and store asks for the same place in the next row.
void mix(const kernel::Mix& call, const Tensor& y) {
  const std::vector<Run> runs = runs_of(call, call.sources);
  const int64_t width = call.width, outputs = y.columns() / width;
  parallel_for(y.rows(), call.weights.columns() * width, [&](Range rows) HWY_ATTR {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for_output_groups(outputs, [&](int64_t first, auto count) HWY_ATTR {
        constexpr int kCount = decltype(count)::value;
        const float* weights = address_of(call.weights) + row * call.weights.columns() + first;
        float* out = address_of(y) + (row * outputs + first) * width;
        for_chunks(width, [&](auto at) HWY_ATTR {
          Vec sums[kCount];
          for (Vec& sum : sums) sum = splat(0);
          const float* weight = weights;
          for (const Run& run : runs) {
            const Vec x = at.load(run.at(row));
            prefetch((run.at(row + 1) + at.index).data);
            for (int j = 0; j < kCount; ++j) sums[j] = hn::MulAdd(splat(weight[j]), x, sums[j]);
            weight += outputs;
          }
          for (int j = 0; j < kCount; ++j) {
            at.store(sums[j], out + j * width);
            prefetch(out + (outputs + j) * width + at.index);
          }
        });
      });
    }
  });
}

void mix_backward(const kernel::Mix& call, const Tensor& dy,
                  const std::vector<Destination>& dsources, const Tensor& dweights) {
  const std::vector<Run> runs = runs_of(call, call.sources);
  const std::vector<Run> druns = runs_of(call, dsources);
  const int64_t width = call.width, outputs = dy.columns() / width;
  parallel_for(dy.rows(), call.weights.columns() * width, [&](Range rows) HWY_ATTR {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t i = 0; i < std::ssize(runs); ++i) {
        const Cursor source = runs[i].at(row), next_source = runs[i].at(row + 1);
        const Cursor next_dsource = druns[i].at(row + 1);
        const float* next_incoming = address_of(dy) + ((row + 1) * outputs + i % outputs) * width;
        for_output_groups(outputs, [&](int64_t first, auto count) HWY_ATTR {
          constexpr int kCount = decltype(count)::value;
          const int64_t cell = row * call.weights.columns() + i * outputs + first;
          const float* incoming = address_of(dy) + (row * outputs + first) * width;
          Cursor dsource = druns[i].at(row);
          dsource.add |= first > 0;
          Vec weights[kCount], dots[kCount];
          for (int j = 0; j < kCount; ++j) {
            weights[j] = splat(address_of(call.weights)[cell + j]);
            dots[j] = splat(0);
          }
          for_chunks(width, [&](auto at) HWY_ATTR {
            const Vec x = at.load(source);
            Vec sum = splat(0);
            for (int j = 0; j < kCount; ++j) {
              const Vec gradient = at.load(incoming + j * width);
              dots[j] = hn::MulAdd(x, gradient, dots[j]);
              sum = hn::MulAdd(weights[j], gradient, sum);
            }
            if (dsource) at.store(sum, dsource);
            prefetch((next_source + at.index).data);
            prefetch((next_dsource + at.index).data);
            prefetch(next_incoming + at.index);
          });
          for (int j = 0; j < kCount; ++j) address_of(dweights)[cell + j] = sum_of(dots[j]);
        });
      }
    }
  });
}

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

void install(Kernels& table) {
  table.mix = mix;
  table.mix_backward = mix_backward;
  table.sinkhorn = sinkhorn;
  table.sinkhorn_backward = sinkhorn_backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_mix)

// Matrix products, through oneDNN primitives that are built once for each shape.

#include <oneapi/dnnl/dnnl.hpp>

#include <cstdlib>
#include <map>

#include "core/check.h"
#include "core/cpu/backend.h"
#include "core/cpu/threads.h"
#include "core/machine.h"

namespace tapeformer {
namespace cpu {
namespace {

using dnnl::memory;

bool has(dnnl::cpu_isa instructions) {
  static const auto present = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
  return (static_cast<unsigned>(instructions) & ~present) == 0;
}

bool has_bf16_instructions() { return has(dnnl::cpu_isa::avx512_core_bf16); }

const dnnl::engine& engine() {
  static const dnnl::engine instance(dnnl::engine::kind::cpu, 0);
  return instance;
}

memory::desc describe(DType dtype, int64_t batch, int64_t rows, int64_t columns, bool transposed) {
  const auto type = dtype == DType::kBF16 ? memory::data_type::bf16 : memory::data_type::f32;
  using Tag = memory::format_tag;
  if (batch == 0) return {{rows, columns}, type, transposed ? Tag::ba : Tag::ab};
  return {{batch, rows, columns}, type, transposed ? Tag::acb : Tag::abc};
}

// A primitive with its argument list. A call only points the arguments at new memory.
class Product {
 public:
  explicit Product(const kernel::Matmul& call) {
    const int64_t batch = call.batch > 1 ? call.batch : 0;
    const memory::desc a = describe(call.a.dtype(), batch, call.m, call.k, call.transpose_a);
    const memory::desc b = describe(call.b.dtype(), batch, call.k, call.n, call.transpose_b);
    const memory::desc out = describe(call.out.tensor.dtype(), batch, call.m, call.n, false);
    const memory::desc bias =
        call.bias ? describe(DType::kF32, batch > 0 ? 1 : 0, 1, call.n, false) : memory::desc();
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    if (call.out.add) {
      dnnl::post_ops add_to_output;
      add_to_output.append_sum();
      attributes.set_post_ops(add_to_output);
    }
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc plan(engine(), a, b, bias, out, attributes);
#else
    const dnnl::matmul::primitive_desc plan({a, b, bias, out}, attributes, engine());
#endif
    primitive_ = dnnl::matmul(plan);
    scratch_floats_ = static_cast<int64_t>(plan.scratchpad_desc().get_size() + 3) / 4;
    const auto declare = [&](int role, const memory::desc& layout) {
      arguments_.emplace(role, memory(layout, engine(), DNNL_MEMORY_NONE));
    };
    declare(DNNL_ARG_SRC, a);
    declare(DNNL_ARG_WEIGHTS, b);
    declare(DNNL_ARG_DST, out);
    if (call.bias) declare(DNNL_ARG_BIAS, bias);
    if (scratch_floats_ > 0) declare(DNNL_ARG_SCRATCHPAD, plan.scratchpad_desc());
  }

  void run(const kernel::Matmul& call) {
    thread_local dnnl::stream stream(engine());
    const Tensor scratch = scratch_floats_ > 0 ? Tensor::empty({scratch_floats_}) : Tensor();
    point(DNNL_ARG_SRC, call.a);
    point(DNNL_ARG_WEIGHTS, call.b);
    point(DNNL_ARG_DST, call.out.tensor);
    point(DNNL_ARG_BIAS, call.bias);
    point(DNNL_ARG_SCRATCHPAD, scratch);
    primitive_.execute(stream, arguments_);
    stream.wait();
  }

 private:
  void point(int role, const Tensor& tensor) {
    if (tensor) arguments_.at(role).set_data_handle(address_of(tensor));
  }

  dnnl::matmul primitive_;
  std::unordered_map<int, memory> arguments_;
  int64_t scratch_floats_ = 0;
};

Product& product_for(const kernel::Matmul& call) {
  // Batches of varying length bring new shapes without end, so the cache starts afresh when full.
  constexpr size_t kMostProducts = 4096;
  thread_local std::map<std::array<int64_t, 6>, Product> cache;
  int64_t flags = 0;
  for (const bool flag : {call.transpose_a, call.transpose_b, call.out.add, bool(call.bias),
                          call.a.dtype() == DType::kF32, call.out.tensor.dtype() == DType::kF32}) {
    flags = 2 * flags + (flag ? 1 : 0);
  }
  if (cache.size() == kMostProducts) cache.clear();
  return cache.try_emplace({call.batch, call.m, call.n, call.k, flags, team_size()}, call)
      .first->second;
}

// bf16 operands are exact in f32 and the sums are f32 either way, so only the speed differs.
void emulate_bf16(kernel::Matmul call) {
  const Destination out = call.out;
  call.a = call.a.to(DType::kF32);
  call.b = call.b.to(DType::kF32);
  call.out = {Tensor::empty(out.tensor.shape())};
  call.int16 = false;
  kernels().matmul(call);
  kernels().combine({.a = call.out.tensor, .out = out});
}

}  // namespace

void onednn_matmul(const kernel::Matmul& call) {
  if (call.out.tensor.elements() == 0) return;
  if (call.k == 0) {
    if (!call.out.add) kernels().zero(call.out.tensor);
    return;
  }
  if (call.a.dtype() == DType::kBF16 && !has_bf16_instructions()) return emulate_bf16(call);
  const ExactTeam team;
  try {
    product_for(call).run(call);
  } catch (const dnnl::error& error) {
    fail("matmul of [{0}, {1}] by [{1}, {2}] in {3}: oneDNN {4}", call.m, call.k, call.n,
         name_of(call.a.dtype()), error.what());
  }
}

bool has_avx512() { return has(dnnl::cpu_isa::avx512_core); }
bool has_pair_products() { return has_bf16_instructions() && !has(dnnl::cpu_isa::avx512_core_amx); }

bool has_vnni(bool wide) {
  return has(wide ? dnnl::cpu_isa::avx512_core_vnni : dnnl::cpu_isa::avx2_vnni);
}

void install_matmul(Kernels& table) {
  table.matmul = onednn_matmul;
  table.linear_backward = kernel::compute_in_turn;
}

}  // namespace cpu

std::string matmul_library() {
  return fmt::format("oneDNN {}.{}.{}", dnnl::version()->major, dnnl::version()->minor,
                     dnnl::version()->patch);
}

bool has_int16_products() { return vector_target().starts_with("AVX"); }

Bf16Support bf16_support() {
  if (cpu::has_bf16_instructions()) return Bf16Support::kNative;
  return std::getenv("TAPEFORMER_EMULATE_BF16") != nullptr ? Bf16Support::kEmulated
                                                           : Bf16Support::kNone;
}

}  // namespace tapeformer

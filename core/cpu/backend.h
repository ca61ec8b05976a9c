#pragma once

#include <string>
#include <vector>

#include "core/backend.h"

namespace tapeformer::cpu {

Backend& backend();

// Each kernel family enters its functions, compiled for the best instruction set at hand.
void install_activation(Kernels& table);
void install_attention(Kernels& table);
void install_blocked_matmul(Kernels& table);  // after install_matmul, whose work it may take
void install_dropout(Kernels& table);
void install_elementwise(Kernels& table);
void install_embedding(Kernels& table);
void install_indexing(Kernels& table);
void install_matmul(Kernels& table);
void install_mix(Kernels& table);
void install_norm(Kernels& table);
void install_normed_linear(Kernels& table);
void install_optimizer(Kernels& table);
void install_reduce(Kernels& table);
void install_rope(Kernels& table);
void install_sinkhorn(Kernels& table);
void install_softmax(Kernels& table);

void onednn_matmul(const kernel::Matmul& call);
// These follow oneDNN's view of the processor, so that ONEDNN_MAX_CPU_ISA limits every kernel.
bool has_avx512();
// AVX-512 BF16 without AMX, which oneDNN's products use and ours do not.
bool has_pair_products();
// One instruction that multiplies int16 pairs and adds, for AVX-512 if `wide` and else for AVX2.
bool has_vnni(bool wide);

// For tests: the instruction sets that this machine can run, best first, and a way to pick one.
std::vector<std::string> vector_targets();
void use_vector_target(const std::string& name);

}  // namespace tapeformer::cpu

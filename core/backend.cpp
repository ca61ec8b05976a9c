#include "core/backend.h"

#include <utility>

#include "core/cpu/backend.h"

namespace tapeformer {
namespace {

Backend* chosen_backend = nullptr;

}  // namespace

Backend& backend() { return chosen_backend != nullptr ? *chosen_backend : cpu::backend(); }

const Kernels& kernels() { return backend().kernels; }

UseBackend::UseBackend(Backend& chosen) : outer_(std::exchange(chosen_backend, &chosen)) {}

UseBackend::~UseBackend() { chosen_backend = outer_; }

}  // namespace tapeformer

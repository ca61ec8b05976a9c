#pragma once

#include <cstdint>

namespace tapeformer {

// How many ops on this thread have had an input that needs a gradient, with or without a tape. If
// it stays the same across a call, nothing in that call learns.
int64_t differentiable_ops();

class Tape;

// For a front end whose tapes do not open and close with C++ scopes.
Tape*& open_tape_of_thread();

}  // namespace tapeformer

#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tapeformer {

// The likeliest token, and the `count` likeliest, best first. Ties go to the lower id.
int32_t likeliest_token(std::span<const float> logits);
std::vector<int32_t> likeliest_tokens(std::span<const float> logits, int64_t count);

}  // namespace tapeformer

#include "train/tokenizers/continuation.h"

#include <algorithm>

namespace tapeformer {

// A character of ours goes first and takes that space, and then its ids are dropped.
Ids encode_continuation(const std::string& text, const Tokenizer& tokenizer,
                        const Tokenizer::Encode& encode) {
  if (!tokenizer.is_foreign() && !tokenizer.tables().add_prefix_space) return encode(text);
  const std::string lead = text.starts_with(' ') ? "a" : "\n";
  const Ids dropped = encode(lead), all = encode(lead + text);
  const auto [unmatched, rest] = std::ranges::mismatch(dropped, all);
  return unmatched == dropped.end() ? Ids(rest, all.end()) : encode(text);
}

}  // namespace tapeformer

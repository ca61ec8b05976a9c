#include "train/tokenizers/added_tokens.h"

#include "train/tokenizers/unicode.h"

namespace tapeformer {

void AddedTokenFinder::add(Token token) {
  if (token.text.empty()) return;  // the normalizer left nothing of it
  const auto first = static_cast<uint8_t>(token.text[0]);
  by_first_byte_[first].push_back(std::move(token));
  empty_ = false;
}

const AddedTokenFinder::Token* AddedTokenFinder::longest_at_start(std::string_view text) const {
  const Token* best = nullptr;
  for (const Token& token : by_first_byte_[static_cast<uint8_t>(text[0])]) {
    const bool longer = best == nullptr || token.text.size() > best->text.size();
    if (longer && text.starts_with(token.text)) best = &token;
  }
  return best;
}

void AddedTokenFinder::split(std::string_view text,
                             const std::function<void(std::string_view)>& plain,
                             const std::function<void(int32_t)>& found) const {
  size_t done = 0;
  for (size_t i = 0; i < text.size() && !empty_;) {
    const Token* token = longest_at_start(text.substr(i));
    if (token == nullptr) {
      ++i;
      continue;
    }
    // `done` is past `i` for a token within the white space that the one before swallowed.
    std::string_view before = text.substr(done, i > done ? i - done : 0);
    if (token->strips_left) before = without_trailing_space(before);
    if (!before.empty()) plain(before);
    found(token->id);
    done = i += token->text.size();
    if (token->strips_right) done = text.size() - without_leading_space(text.substr(i)).size();
  }
  if (done < text.size()) plain(text.substr(done));
}

}  // namespace tapeformer

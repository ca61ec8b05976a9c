#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tapeformer {

// Finds a tokenizer's added tokens in text, as Hugging Face does: at the earliest place, the
// longest.
class AddedTokenFinder {
 public:
  struct Token {
    std::string text;
    int32_t id;
    bool strips_left, strips_right;  // it swallows the white space on that side
  };

  void add(Token token);

  // Calls `found` for each token, and `plain` for each stretch of text between them, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& plain,
             const std::function<void(int32_t)>& found) const;

 private:
  const Token* longest_at_start(std::string_view text) const;

  std::array<std::vector<Token>, 256> by_first_byte_;
  bool empty_ = true;
};

}  // namespace tapeformer

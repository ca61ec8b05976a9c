#pragma once

// The normalisers that a tokenizer.json may ask for, and the classes of characters beneath them.

#include <algorithm>
#include <string>

namespace tapeformer {

struct Normalizer {
  bool compose = false;        // NFC, as the last step
  bool compose_first = false;  // NFC, before BERT's steps
  // BERT's steps, in the order that they apply.
  bool clean = false;  // drop control characters, and make every kind of space a plain one
  bool space_ideographs = false;
  bool strip_accents = false;
  bool lower_case = false;

  bool changes_text() const { return compose || compose_first || is_berts(); }
  std::string operator()(std::string_view text) const;

  bool is_berts() const { return clean || space_ideographs || strip_accents || lower_case; }
};

// By Unicode's White_Space, which includes the no-break space, for example.
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

// The entry of an ordered table whose `first` and `last` enclose the character, or null.
template <typename Table>
const typename Table::value_type* find_run(const Table& runs, char32_t character) {
  if (runs.empty() || character < runs.front().first) return nullptr;
  const auto found = std::ranges::lower_bound(runs, character, {}, &Table::value_type::last);
  return found != runs.end() && found->first <= character ? &*found : nullptr;
}

}  // namespace tapeformer

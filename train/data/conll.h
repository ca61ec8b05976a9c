#pragma once

#include "train/data/rows.h"

namespace tapeformer {

// Each line has a word first, or after its number, and its tag last. A blank line ends a sentence.
// A row has the lists "words" and "tags". `name` stands for the text in errors.
std::vector<Row> parse_conll(std::string_view text, const std::string& name);

// Whether most of the lines at the start of a file end in a tag.
bool looks_like_conll(std::string_view start);

// O, or a type after B-, I-, E-, S-, L- or U-.
bool is_entity_tag(std::string_view tag);

}  // namespace tapeformer

#pragma once

#include <filesystem>
#include <string>

namespace tapeformer {

// Older BERT folders have no tokenizer.json, only a vocab.txt with a token on each line. This gives
// the document that transformers makes of that file and the settings beside it.
std::string tokenizer_json_of_vocabulary(const std::filesystem::path& file);

}  // namespace tapeformer

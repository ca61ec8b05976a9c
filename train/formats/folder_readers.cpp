// From mlx_lm/models of mlx-lm 0.32, and converters/transformers.py of CTranslate2 4.9.
// tests/readers/test_caveats.py holds this table to what they do.

#include "train/formats/folder_readers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "train/tokenizers/special_tokens.h"

namespace tapeformer {
namespace {

// What a reader needs of some model types, and what comes of it if a model lacks that.
struct ReaderNeed {
  enum Outcome { kIsWrong, kFailsOrIsWrong, kFails };  // a later one hides an earlier

  NamePatterns types;
  bool is_met;
  Outcome otherwise;
  std::string what;
};

struct FolderReader {
  const char* name;
  NamePatterns missing_types;
  std::vector<ReaderNeed> needs;
};

// CTranslate2 passes no epsilon on for some types, and so takes its default for their kind of norm.
std::optional<double> assumed_norm_eps(const std::string& type) {
  if (type == "gpt2" || type == "gpt_neox") return 1e-5;
  if (type == "gemma3_text" || type == "t5") return 1e-6;
  return std::nullopt;
}

ReaderNeed derived_head_size(NamePatterns types, const ModelConfig& m,
                             ReaderNeed::Outcome otherwise) {
  return {std::move(types), *m.head_size * m.heads == m.width, otherwise,
          "a model.head_size of width / heads"};
}

ReaderNeed no_window(const ModelConfig& m) {
  return {{"qwen*"}, std::ranges::max(m.window) == 0, ReaderNeed::kIsWrong, "model.window=0"};
}

// mlx-lm rounds Gemma's embedding scale to the 8 bits of bf16, whatever the weights' type.
bool root_survives_bf16(int64_t width) {
  int exponent = 0;
  const double steps = 256 * std::frexp(std::sqrt(width), &exponent);
  return std::abs(std::round(steps) / steps - 1) < 2e-4;
}

FolderReader mlx_lm(const ModelConfig& m, const Tokenizer* tokenizer) {
  using enum Activation;
  using enum ReaderNeed::Outcome;
  const int64_t period = window_period(m);
  // It encodes a few words of its own as it loads.
  const bool takes_any_word = tokenizer == nullptr ||
                              tokenizer->tables().kind != TokenizerTables::kWords ||
                              tokenizer->tables().unknown;
  return {
      "mlx-lm",
      {"opt", "openai-gpt"},
      {{{"gpt2"}, m.activation == kGeluTanh, kFails, "model.activation=gelu_tanh"},
       {{"gpt_neox"},
        m.activation == kGeluTanh || m.activation == kGelu,
        kIsWrong,
        "model.activation=gelu or gelu_tanh"},
       {{"gpt2", "gpt_neox"}, m.ffn_width == 4 * m.width, kFails, "a model.ffn_width of 4 * width"},
       {{"gpt2"}, m.tie_embeddings, kFails, "model.tie_embeddings=true"},
       {{"gpt_neox"}, !m.tie_embeddings, kFails, "model.tie_embeddings=false"},
       {{"llama", "qwen*", "olmo2"}, m.activation == kSwiGlu, kIsWrong, "model.activation=swiglu"},
       {{"gemma3_text"}, m.activation == kGeGlu, kIsWrong, "model.activation=geglu"},
       {{"gemma3_text"},
        period > 0 && period <= m.layers,
        kFails,
        "a model.window of local layers and then a global one, repeating"},
       {{"gemma3_text"},
        root_survives_bf16(m.width),
        kIsWrong,
        "a model.width whose root bf16 can hold (the error is slight)"},
       {{"*"}, takes_any_word, kFails, "a data.tokenizer other than word"},
       derived_head_size({"qwen2"}, m, kFails),
       no_window(m)}};
}

FolderReader ctranslate2(const std::string& type, const ModelConfig& m,
                         const Tokenizer* tokenizer) {
  using enum Activation;
  using enum ReaderNeed::Outcome;
  const double eps = assumed_norm_eps(type).value_or(m.norm_eps);
  const bool names_unknown_token = tokenizer == nullptr ||
                                   SpecialTokens(*tokenizer).end != SpecialTokens::kAbsent ||
                                   tokenizer->find_added("[UNK]");
  return {"CTranslate2",
          {"openai-gpt", "olmo2", "qwen3_moe"},
          {{{"*"}, m.activation != kReluSquared, kFails, "another model.activation"},
           {{"llama", "qwen*"}, m.activation == kSwiGlu, kIsWrong, "model.activation=swiglu"},
           {{"gemma3_text"}, m.activation == kGeGlu, kIsWrong, "model.activation=geglu"},
           {{"*"}, m.norm_eps == eps, kIsWrong, fmt::format("model.norm_eps={}", eps)},
           {{"gpt_neox"}, m.rope_base[0] == 10'000, kIsWrong, "model.rope_base=10000"},
           {{"gpt2", "opt", "gemma3_text", "gpt_neox"},
            names_unknown_token,
            kFails,
            "an end token, which data.tokenizer=bpe gives"},
           {{"opt"}, *m.vocab_size % 8 == 0, kFails, "a vocabulary that is a multiple of 8"},
           {{"marian"},
            false,
            kIsWrong,
            "a decoder that starts from zeros, as only the published Marians do"},
           derived_head_size({"llama", "qwen2"}, m, kFailsOrIsWrong),
           no_window(m)}};
}

std::string caveat_of(const FolderReader& reader, const std::string& type) {
  if (matches_any(reader.missing_types, type))
    return fmt::format("{} cannot run any {}", reader.name, type);
  std::vector<std::string> lacking;
  ReaderNeed::Outcome outcome = ReaderNeed::kIsWrong;
  for (const ReaderNeed& need : reader.needs) {
    if (need.is_met || !matches_any(need.types, type)) continue;
    lacking.push_back(need.what);
    outcome = std::max(outcome, need.otherwise);
  }
  if (lacking.empty()) return "";
  constexpr std::array kOutcomes = {"would give wrong results", "would fail or give wrong results",
                                    "cannot run it"};
  return fmt::format("{} {}, as it needs {}", reader.name, kOutcomes.at(outcome),
                     fmt::join(lacking, " and "));
}

}  // namespace

double portable_norm_eps(const Architecture& architecture, const ModelConfig& model) {
  const double assumed = assumed_norm_eps(architecture.model_type).value_or(model.norm_eps);
  // The stream is multiplied by this. A larger one could overflow f16, and a smaller one would
  // underflow it. Gemma stores a gain less 1, in which a small gain loses its digits.
  const double factor = std::sqrt(assumed / model.norm_eps);
  const double least = model.norm_placement == NormPlacement::kSandwich ? 1.0 / 4 : 1.0 / 128;
  return factor >= least && factor <= 4 ? assumed : model.norm_eps;
}

std::string reader_caveats(const Architecture& architecture, const ModelConfig& native,
                           const Tokenizer* tokenizer) {
  if (native.family == Family::kEncoder || !native.predicts_tokens()) return "";
  const std::string type = architecture.model_type;
  std::vector<std::string> clauses;
  if (native.family == Family::kDecoder)
    clauses.push_back(caveat_of(mlx_lm(native, tokenizer), type));
  clauses.push_back(caveat_of(ctranslate2(type, native, tokenizer), type));
  std::erase(clauses, "");
  return fmt::format("{}", fmt::join(clauses, "; "));
}

}  // namespace tapeformer

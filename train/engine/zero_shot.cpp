#include "train/engine/zero_shot.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "train/data/batch.h"
#include "train/data/data_file.h"
#include "train/engine/likelihoods.h"
#include "train/io/progress.h"
#include "train/models/loading.h"
#include "train/tasks/loss.h"
#include "train/tokenizers/special_tokens.h"

namespace tapeformer {
namespace {

// What stands for an empty context: the tokenizer's start token, or else its end token. A `char`
// tokenizer may have neither, and its texts then start after a newline.
int32_t token_before_text(const StoredModel& source) {
  const Tokenizer& tokenizer = source.text_tokenizer();
  const int32_t end = SpecialTokens(tokenizer).end;
  // One that only config.json names, as Qwen's does, is not the tokenizer's own.
  const auto names_start = [&](const char* file) {
    return !member(source.metadata.json(file), "bos_token").is_null();
  };
  const auto start = tokenizer.roles().find("bos");
  if (start != tokenizer.roles().end() && !start->second.empty() &&
      (names_start("tokenizer_config.json") || names_start("special_tokens_map.json")))
    return start->second.front();
  if (end != SpecialTokens::kAbsent) return end;
  const auto newline = tokenizer.tables().ids.find("\n");
  return newline != tokenizer.tables().ids.end() ? newline->second : 0;
}

// Turns rows into tokens.
class ZeroShotEncoder {
 public:
  explicit ZeroShotEncoder(const StoredModel& source)
      : tokenizer_(source.text_tokenizer()),
        encode_(tokenizer_.encoder()),
        start_(token_before_text(source)) {}

  // A token may depend on the text before it. So each answer is encoded together with the context,
  // and its tokens are those past the length of the context's own encoding. White space that ends
  // the context goes with the answer, since tokens start with their space.
  Alternatives operator()(const ZeroShotRow& row) const try {
    const std::string_view trimmed = without_trailing_space(row.context);
    const std::string context = known_part(trimmed);
    const std::string gap = known_part(row.context.substr(trimmed.size()) + " ");
    const Ids own = encode_(context);
    Alternatives item{.context = own.empty() ? Ids{start_}
                                 : own.front() == start_
                                     ? own
                                     : joined({tokenizer_.tables().before, own})};
    for (const std::string& answer : row.answers) {
      const Ids whole = encode_(context + gap + known_part(answer));
      item.continuations.emplace_back(whole.begin() + std::min(std::ssize(own), std::ssize(whole)),
                                      whole.end());
    }
    return item;
  } catch (const InputError& error) {
    refuse("{}: {}", row.place, error.what());
  }

  bool knows(std::string_view text) const {
    const TokenizerTables& tables = tokenizer_.tables();
    if (tables.unknown ||
        (tables.kind != TokenizerTables::kCharacters && tables.kind != TokenizerTables::kWords))
      return true;
    try {
      encode_(text);
      return true;
    } catch (const InputError&) {
      return false;
    }
  }

 private:
  // The text without the characters, or the words, that the vocabulary lacks.
  std::string known_part(std::string_view text) const {
    if (knows(text)) return std::string(text);
    const TokenizerTables& tables = tokenizer_.tables();
    std::string kept;
    if (tables.kind == TokenizerTables::kWords) {
      words_.split(text, [&](std::string_view word) {
        const std::string token = " " + std::string(word);
        if (tables.ids.contains(token) || tokenizer_.find_added(word)) kept += token;
      });
      return kept;
    }
    while (!text.empty()) {
      const std::string character = to_utf8(take_character(text));
      if (tables.ids.contains(character)) kept += character;
    }
    return kept;
  }

  const Tokenizer& tokenizer_;
  Tokenizer::Encode encode_;
  int32_t start_;
  Splitter words_{kWordPattern, Splitter::kDropGaps};
};

// Whether the right answer has the highest score. Of equal scores, the first wins.
bool gold_is_best(const ZeroShotRow& row, const std::vector<double>& scores) {
  return std::isfinite(scores[row.gold]) &&
         std::ranges::max_element(scores) == scores.begin() + static_cast<int64_t>(row.gold);
}

// Says which rows the model could not read whole, and counts them in the result.
void report_rows(const std::vector<std::string>& places, const char* key, const char* what,
                 OrderedJson& result) {
  if (places.empty()) return;
  result[key] = places.size();
  note(valid_utf8(
      fmt::format("in {}, {}: {}", counted(std::ssize(places), "row"), what, first_few(places))));
}

}  // namespace

void check_takes_zero_shot(const StoredModel& source) {
  check_has_head(source);
  const ModelConfig& model = source.config.model;
  if (model.family != Family::kDecoder || !model.predicts_tokens()) {
    refuse(
        "a zero-shot task needs a decoder that predicts the next token, and this model {}. Score "
        "it on data like that of its training, with --data",
        !model.predicts_tokens()           ? "gives labels or vectors"
        : model.family == Family::kEncoder ? "is an encoder"
        : model.family == Family::kPrefix  ? "is a prefix model"
                                           : "is an encoder-decoder");
  }
  source.text_tokenizer();
}

OrderedJson evaluate_zero_shot(const Model& model, std::span<const ZeroShotRow> rows) {
  check_takes_zero_shot(model.stored());
  const UseCompute in_use(model.compute());
  const ZeroShotEncoder encoder(model.stored());
  std::vector<Alternatives> items;
  std::vector<std::string> truncated, unknown;  // the places of those rows
  for (const ZeroShotRow& row : rows) {
    check_for_stop();
    const Alternatives& item = items.emplace_back(encoder(row));
    const auto overflows = [&](const Ids& answer) {
      return std::ssize(item.context) + std::ssize(answer) - 1 > model.config().model.context;
    };
    if (std::ranges::any_of(item.continuations, overflows)) truncated.push_back(row.place);
    const auto is_known = [&](const std::string& text) { return encoder.knows(text); };
    if (!is_known(row.context) || !std::ranges::all_of(row.answers, is_known))
      unknown.push_back(row.place);
  }

  const std::vector<std::vector<Likelihood>> found = likelihoods(model.transformer(), items);
  RunningMean accuracy, normalised, nats;
  for (size_t i = 0; i < rows.size(); ++i) {
    const ZeroShotRow& row = rows[i];
    std::vector<double> scores, per_character;
    for (size_t j = 0; j < row.answers.size(); ++j) {
      if (std::isnan(found[i][j].log_probability))
        refuse("{}: the model's logits are not finite, so it has no score", row.place);
      // An answer with no token would otherwise have a probability of 1.
      scores.push_back(items[i].continuations[j].empty() ? -HUGE_VAL : found[i][j].log_probability);
      const auto length = std::ranges::count_if(row.answers[j], starts_character);
      per_character.push_back(length == 0 ? -HUGE_VAL : scores[j] / static_cast<double>(length));
    }
    if (row.kind == ZeroShotRow::kContinuation) {
      const bool can_write = std::isfinite(scores[0]) && encoder.knows(row.answers[0]);
      accuracy += {can_write && found[i][0].is_greedy ? 1.0 : 0.0, 1};
      if (can_write) nats += {-scores[0], 1};
    } else {
      accuracy += {gold_is_best(row, scores) ? 1.0 : 0.0, 1};
      normalised += {gold_is_best(row, per_character) ? 1.0 : 0.0, 1};
    }
  }

  OrderedJson result = {{"rows", rows.size()}, {"accuracy", accuracy.value()}};
  if (rows.front().kind == ZeroShotRow::kChoices)
    result["accuracy_normalised"] = normalised.value();
  if (nats.count > 0) result["perplexity"] = std::exp(nats.value());
  report_rows(truncated, "rows_truncated", "the text is longer than model.context", result);
  report_rows(unknown, "rows_with_unknown_text", "text that the tokenizer lacks was left out",
              result);
  return result;
}

}  // namespace tapeformer

#include "train/models/text_model.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "train/config/config_keys.h"
#include "train/data/batch.h"
#include "train/io/progress.h"
#include "train/io/text.h"

namespace tapeformer {
namespace {

constexpr std::string_view kBlank = "[MASK]";
constexpr int64_t kLongestSpan = 40;

void extend(Ids& ids, const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); }

std::vector<float> probabilities_of(std::span<const float> logits) {
  const Tensor row = Tensor::from_floats({std::ssize(logits)}, {logits.begin(), logits.end()});
  return softmax(Var(row)).value().to_vector();
}

int32_t greedy(std::span<const float> logits) {
  Random unused(0);
  return sample_token(logits, {.temperature = 0}, unused);
}

// The text around the blanks. A BPE token holds the space before its word, so a blank does too.
std::vector<Ids> pieces_around_blanks(const Tokenizer& tokenizer, std::string_view text) {
  const bool tokens_hold_spaces = !tokenizer.tables().merges.pairs().empty();
  std::vector<Ids> pieces;
  for (size_t blank = text.find(kBlank); blank != std::string::npos; blank = text.find(kBlank)) {
    const bool drop_space = tokens_hold_spaces && text.substr(0, blank).ends_with(' ');
    pieces.push_back(tokenizer.encode(text.substr(0, blank - (drop_space ? 1 : 0))));
    text.remove_prefix(blank + kBlank.size());
  }
  pieces.push_back(tokenizer.encode(text));
  return pieces;
}

// bf16 can turn a near tie, and all the text after it would then differ from other tools'.
DType writing_precision(const Config& config) {
  const DType fastest = prepare_device(config);
  return config.train.precision == PrecisionChoice::kAuto ? DType::kF32 : fastest;
}

}  // namespace

Ids prompt_ids(const Tokenizer& tokenizer, const std::string& text) {
  Ids ids = tokenizer.framed(tokenizer.encode(text));
  if (!ids.empty()) return ids;
  if (const int32_t end = SpecialTokens(tokenizer).end; end != SpecialTokens::kAbsent) return {end};
  const auto newline = tokenizer.tables().ids.find("\n");
  return {newline != tokenizer.tables().ids.end() ? newline->second : 0};
}

Ids masked_prompt_ids(const Tokenizer& tokenizer, const std::string& text) {
  const std::vector<Ids> pieces = pieces_around_blanks(tokenizer, text);
  if (pieces.size() == 1) return prompt_ids(tokenizer, text);
  Ids ids = pieces.front();
  for (size_t i = 1; i < pieces.size(); ++i) {
    ids.push_back(SpecialTokens(tokenizer).mask);
    extend(ids, pieces[i]);
  }
  return tokenizer.framed(ids);
}

TextModel::TextModel(const StoredModel& stored)
    : config_(stored.config()),
      kind_(config_.objective_kind()),
      tokenizer_(stored.tokenizer()),
      special_(tokenizer_),
      model_(stored.load()),
      precision_(writing_precision(config_)) {}

Prompt TextModel::pair_prompt(Ids source) const {
  const bool two_stacks = config_.model.family == Family::kEncoderDecoder;
  source.push_back(two_stacks ? special_.end : special_.separator);
  return two_stacks ? Prompt{{special_.start}, source} : Prompt{source};
}

Prompt TextModel::blank_prompt(const std::vector<Ids>& pieces,
                               const std::vector<Ids>& spans) const {
  const bool sentinels = kind_ == ObjectiveKind::kSpanCorruption;
  if (sentinels && pieces.size() > special_.sentinels.size()) {
    refuse("this model can fill {} blanks at once", special_.sentinels.size() - 1);
  }
  Prompt prompt{.tokens = {sentinels ? special_.start : special_.span_start}};
  Ids text = pieces.front();
  for (size_t blank = 0; blank + 1 < pieces.size(); ++blank) {
    if (sentinels) {
      text.push_back(special_.sentinels[blank]);
      if (blank <= spans.size()) prompt.tokens.push_back(text.back());
      if (blank < spans.size()) extend(prompt.tokens, spans[blank]);
    } else {  // GLM reads the earlier spans as text
      if (blank == spans.size()) prompt.blank = std::ssize(text);
      extend(text, blank < spans.size() ? spans[blank] : Ids{special_.mask});
    }
    extend(text, pieces[blank + 1]);
  }
  // Every text that T5 learnt from ended in a blank.
  if (sentinels && !pieces.back().empty()) text.push_back(special_.sentinels[pieces.size() - 1]);
  text.push_back(sentinels ? special_.end : special_.span_start);
  if (std::ssize(text) > config_.model.context) {
    refuse("the prompt takes {} tokens, but model.context is {}", text.size(),
           config_.model.context);
  }
  (sentinels ? prompt.source : prompt.tokens) = text;
  return prompt;
}

TextModel::Span TextModel::write_span(Prompt prompt, int64_t least, int64_t most,
                                      const Choose& choose,
                                      const std::function<void(int32_t)>& on_token) const {
  if (prompt.blank || !prompt.source.empty()) {
    most = std::min(most, config_.model.context - std::ssize(prompt.tokens) + 1);
  }
  Generator generator(*model_, std::move(prompt));
  Span span;
  while (std::ssize(span.ids) < most) {
    const std::span<const float> all = generator.logits();
    std::vector<float> logits(all.begin(), all.end());
    for (const int32_t id : tokenizer_.tables().special) {
      if (std::ssize(span.ids) < least) logits[id] = -INFINITY;
    }
    const int32_t token = choose(logits);
    if (!on_token) span.probability *= probabilities_of(all)[token];
    if (tokenizer_.is_special(token)) break;
    if (on_token) on_token(token);
    span.ids.push_back(token);
    generator.append(token);
  }
  return span;
}

void TextModel::sample(const std::string& prompt, int64_t tokens, const SamplingOptions& options,
                       Random random, const std::function<void(const std::string&)>& write) const {
  if (kind_ == ObjectiveKind::kMasked) {
    refuse(
        "an encoder sees the text on both sides of each token, and never learnt to continue "
        "one. Use: tapeformer fill MODEL --prompt 'some [MASK] text'");
  }
  Ids text = tokenizer_.encode(prompt);
  write(prompt);
  Utf8Stream stream;
  const Choose choose = [&](auto logits) { return sample_token(logits, options, random); };
  const auto show = [&](int32_t token) { write(stream.feed(tokenizer_.bytes_of(token))); };
  if (kind_ == ObjectiveKind::kPairs) {
    write("\n");
    write_span(pair_prompt(text), 0, tokens, choose, show);
  } else if (kind_ == ObjectiveKind::kNextToken || kind_ == ObjectiveKind::kPrefix) {
    write_span({prompt_ids(tokenizer_, prompt)}, 0, tokens, choose, show);
  } else {
    // A model of spans continues a text by filling a blank at its end, again and again.
    while (tokens > 0) {
      const int64_t kept = std::min(std::ssize(text), config_.model.context / 3);
      const Prompt next = blank_prompt({{text.end() - kept, text.end()}, {}}, {});
      const Ids span = write_span(next, 1, tokens, choose, show).ids;
      extend(text, span);
      tokens -= std::ssize(span);
    }
  }
  write(stream.finish());
}

std::vector<std::vector<TextModel::Candidate>> TextModel::fill(const std::string& prompt,
                                                               int64_t count) const {
  if (kind_ != ObjectiveKind::kMasked && kind_ != ObjectiveKind::kSpanCorruption &&
      kind_ != ObjectiveKind::kBlankInfilling) {
    refuse("this model was trained with objective.kind: {}, which has no blanks. Use {}",
           name_of(kind_), kind_ == ObjectiveKind::kPairs ? "translate" : "sample");
  }
  const std::vector<Ids> pieces = pieces_around_blanks(tokenizer_, prompt);
  if (pieces.size() == 1) refuse("the prompt has no {} to fill", kBlank);
  std::vector<std::vector<Candidate>> blanks;
  if (kind_ != ObjectiveKind::kMasked) {
    for (std::vector<Ids> spans; spans.size() + 1 < pieces.size();) {
      const Span span = write_span(blank_prompt(pieces, spans), 1, kLongestSpan, greedy);
      blanks.push_back({{tokenizer_.decode(span.ids), span.probability}});
      spans.push_back(span.ids);
    }
    return blanks;
  }
  const Example example{.tokens = masked_prompt_ids(tokenizer_, prompt)};
  const Tensor logits = (*model_)(collate(std::span(&example, 1)).input).value();
  for (size_t place = 0; place < example.tokens.size(); ++place) {
    if (example.tokens[place] != special_.mask) continue;
    std::vector<float> left =
        probabilities_of(logits.floats().subspan(place * tokenizer_.size(), tokenizer_.size()));
    for (const int32_t id : tokenizer_.tables().special) left[id] = -1;
    std::vector<Candidate>& candidates = blanks.emplace_back();
    for (int32_t id = greedy(left); left[id] >= 0 && std::ssize(candidates) < count;
         id = greedy(left)) {
      candidates.push_back({tokenizer_.decode(std::span(&id, 1)), std::exchange(left[id], -1)});
    }
  }
  return blanks;
}

Ids TextModel::encode_line(const std::vector<std::string>& lines, size_t index,
                           int64_t room) const {
  Ids ids;
  try {
    ids = tokenizer_.encode(lines[index]);
  } catch (const InputError& error) {
    refuse("line {}: {}", index + 1, error.what());
  }
  if (std::ssize(ids) > room) {
    note(fmt::format("line {} has {} tokens, and is cropped to the {} that model.context allows",
                     index + 1, ids.size(), room));
    ids.resize(room);
  }
  return ids;
}

std::vector<std::string> TextModel::translate(const std::vector<std::string>& lines,
                                              int64_t beams) const {
  if (kind_ != ObjectiveKind::kPairs) {
    refuse("translate needs a model trained with objective.kind: pairs, and this one has {}",
           name_of(kind_));
  }
  // In one stack the answer shares the context with its prompt.
  const int64_t context = config_.model.context;
  const int64_t room = config_.model.family == Family::kEncoderDecoder ? context - 1 : context - 2;
  std::map<size_t, std::vector<std::pair<size_t, Prompt>>> by_length;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].find_first_not_of(" \t") == std::string::npos) continue;
    const Ids ids = encode_line(lines, i, room);
    by_length[ids.size()].emplace_back(i, pair_prompt(ids));
  }
  const size_t batch_size = std::max<int64_t>(1, 128 / beams);
  std::vector<std::string> results(lines.size());
  size_t done = 0;
  for (const auto& [length, group] : by_length) {
    for (size_t first = 0; first < group.size(); first += batch_size) {
      std::vector<Prompt> prompts;
      for (size_t i = first; i < std::min(group.size(), first + batch_size); ++i) {
        prompts.push_back(group[i].second);
      }
      const std::vector<Ids> answers =
          beam_search(*model_, prompts, {beams, special_.end, context});
      for (size_t i = 0; i < answers.size(); ++i) {
        std::string& line = results[group[first + i].first] = tokenizer_.decode(answers[i]);
        std::ranges::replace_if(
            line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
      }
      show_status(fmt::format("translated {}/{} lines", done += answers.size(), lines.size()));
    }
  }
  return results;
}

Tensor TextModel::embed(const std::vector<std::string>& lines) const {
  const bool two_stacks = config_.model.family == Family::kEncoderDecoder;
  const int64_t width = config_.model.width;
  const int64_t room = config_.model.context - (two_stacks ? 1 : std::ssize(tokenizer_.framed({})));
  Tensor vectors = Tensor::zeros({std::ssize(lines), width});
  for (size_t i = 0; i < lines.size(); ++i) {
    const Ids ids = encode_line(lines, i, room);
    if (ids.empty()) continue;
    Example example{.tokens = two_stacks ? pair_prompt(ids).source : tokenizer_.framed(ids)};
    example.prefix = static_cast<int32_t>(example.tokens.size());
    const Var pooled = mean(model_->encode(collate(std::span(&example, 1)).input.tokens), 1);
    std::ranges::copy(pooled.value().floats(), vectors.mutable_floats().subspan(i * width).begin());
    show_status(fmt::format("embedded {}/{} lines", i + 1, lines.size()));
  }
  return vectors;
}

}  // namespace tapeformer

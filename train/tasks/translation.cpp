#include "train/tasks/translation.h"

#include <algorithm>

#include "train/io/progress.h"
#include "train/tasks/generation.h"
#include "train/tasks/row_task.h"
#include "train/tokenizers/splitter.h"

namespace tapeformer {
namespace {

Names sentences_in(std::string_view text) {
  static const Splitter splitter(
      R"((?:[^\n.!?。！？]++|[.!?]++(?=\S))++[.!?。！？]*+|[.!?。！？]++)", Splitter::kDropGaps);
  Names sentences;
  splitter.split(text, [&](std::string_view sentence) {
    sentence = without_trailing_space(without_leading_space(sentence));
    if (!sentence.empty()) sentences.emplace_back(sentence);
  });
  return sentences;
}

// At a space near its middle, or else between two characters. One character stays whole.
Names halves_of(const std::string& text) {
  const size_t space = text.rfind(' ', text.size() / 2 + text.size() / 8);
  if (space != std::string::npos && space > text.size() / 8 && space + 1 < text.size())
    return {text.substr(0, space), text.substr(space + 1)};
  size_t cut = text.size() / 2;
  while (cut > 0 && !starts_character(text[cut])) --cut;
  return cut == 0 ? Names{text} : Names{text.substr(0, cut), text.substr(cut)};
}

// Some of a row's source.
struct SourcePart {
  size_t row;
  std::string instruction;  // T5's "translate English to German: ", which each part needs
  std::string text;
  std::optional<Continuation> answer;
  bool is_cropped = false;
};

class Translator {
 public:
  Translator(const Task& task, const Transformer& model) : task_(task), model_(model) {
    // In one stack the answer shares the context with its prompt.
    const Prompt frame = task.prompting().prompt({});
    room_ = model.config().source_context() -
            (frame.source.empty() ? std::ssize(frame.tokens) + 1 : std::ssize(frame.source));
  }

  // A model whose answers have a least length, as a summariser's do, would write that much for each
  // sentence. So it gets a source whole, or as much of it as fits.
  bool splits_sources() const {
    const auto& rules = model_.decoding_rules;
    return !rules || std::max(rules->min_length, rules->min_answer) <= 1;
  }

  // Appends `part` to `parts`, in pieces that each fit.
  void add(const SourcePart& part, std::vector<SourcePart>& parts) const {
    const bool fits = std::ssize(ids_of(part)) <= room_;
    if (fits || !splits_sources()) {
      parts.emplace_back(part).is_cropped = !fits;
      return;
    }
    Names pieces = sentences_in(part.text);
    if (pieces.size() < 2) pieces = halves_of(part.text);
    if (pieces.size() < 2) refuse("model.context has no room for this source");
    for (std::string& piece : pieces) add({part.row, part.instruction, std::move(piece)}, parts);
  }

  // Answers those that have no answer yet.
  void answer(std::vector<SourcePart>& parts, int64_t beams, int64_t most) const {
    std::vector<Prompt> prompts;
    for (const SourcePart& part : parts) {
      if (part.answer) continue;
      Ids ids = ids_of(part);
      task_.tokenizer().crop(ids, nullptr, room_);
      prompts.push_back(task_.prompting().prompt(ids));
    }
    std::vector<Continuation> answers =
        continue_prompts(model_, prompts, task_.prompting().end_tokens(), most, beams);
    auto next = answers.begin();
    for (SourcePart& part : parts) {
      if (!part.answer) part.answer = std::move(*next++);
    }
  }

 private:
  Ids ids_of(const SourcePart& part) const { return encode_(part.instruction + part.text); }

  const Task& task_;
  const Transformer& model_;
  Tokenizer::Encode encode_ = task_.tokenizer().encoder();
  int64_t room_;
};

}  // namespace

std::vector<Translation> translate_rows(const Task& task, const Transformer& model,
                                        std::span<const Row> rows, int64_t beams, int64_t most) {
  const Translator translator(task, model);
  std::vector<SourcePart> whole, parts;
  for_rows(rows, [&](const Row& row, int64_t number) {
    const std::string text = row.text("source");
    const size_t colon = text.starts_with("translate ") ? text.substr(0, 60).find(": ") : text.npos;
    const size_t start = colon == std::string::npos ? 0 : colon + 2;
    if (!is_blank(text))
      translator.add({static_cast<size_t>(number), text.substr(0, start), text.substr(start)},
                     whole);
  });
  translator.answer(whole, beams, most);
  // A source may fit where its answer does not.
  for (SourcePart& part : whole) {
    const bool filled_context = !part.answer->ended && std::ssize(part.answer->ids) < most;
    const Names sentences =
        filled_context && translator.splits_sources() ? sentences_in(part.text) : Names();
    if (sentences.size() < 2) {
      parts.push_back(std::move(part));
      continue;
    }
    for (const std::string& sentence : sentences)
      translator.add({part.row, part.instruction, sentence}, parts);
  }
  translator.answer(parts, beams, most);

  std::vector<Translation> results(rows.size());
  for (const SourcePart& part : parts) {
    Translation& result = results[part.row];
    Ids ids = part.answer->ids;
    for (const int32_t id : task.special().opening) std::erase(ids, id);
    result.text += (result.text.empty() ? "" : " ") + valid_utf8(task.tokenizer().decode(ids));
    const bool is_cut = !part.answer->ended, has_room = std::ssize(part.answer->ids) < most;
    result.truncated |= (is_cut && has_room) || part.is_cropped;
    result.out_of_tokens |= is_cut && !has_room;
  }
  return results;
}

}  // namespace tapeformer

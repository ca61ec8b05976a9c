// BERT's objective: predict some hidden tokens from the text on both sides.

#include <algorithm>

#include "core/check.h"
#include "train/tasks/generation.h"
#include "train/tasks/text_task.h"

namespace tapeformer {
namespace {

class Masked : public TextTask {
 public:
  using TextTask::TextTask;

  int64_t window() const override { return example_length() - std::ssize(framed({})); }

  // Of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay.
  Example from_text(const Ids& text, Random random) const override {
    Example example{.tokens = framed(text)};
    example.targets.assign(example.tokens.size(), kNoTarget);
    std::vector<size_t> places;
    for (size_t i = 0; i < example.tokens.size(); ++i) {
      if (!tokenizer_.is_special(example.tokens[i])) places.push_back(i);
    }
    random.shuffle(std::span(places));
    const int64_t wanted =
        std::max<int64_t>(1, share_of(std::ssize(places), key<double>("mask_rate")));
    places.resize(std::min<int64_t>(wanted, std::ssize(places)));
    for (const size_t place : places) {
      int32_t& token = example.tokens[place];
      example.targets[place] = token;
      const double draw = random.uniform();
      if (draw < 0.8) token = special_.mask;
      if (draw < 0.9) continue;
      do {
        token = static_cast<int32_t>(random.below(tokenizer_.size()));
      } while (tokenizer_.is_special(token));
    }
    return example;
  }

  // About the first [MASK], or else the last token.
  PredictionInput prediction_input(const std::string& text) const override {
    PredictionInput asked = at_end_of(with_masks(pieces_around_blanks(tokenizer_, text)));
    const Ids& ids = asked.example.tokens;
    asked.place =
        std::min<int64_t>(asked.place, std::ranges::find(ids, special_.mask) - ids.begin());
    return asked;
  }

  TextContinuation continuation() const override {
    refuse(
        "an encoder sees the text on both sides of each token, and never learnt to continue "
        "one. Use: tapeformer fill MODEL --prompt 'some [MASK] text'");
  }

  std::vector<std::vector<Candidate>> fill(const Transformer& model, const std::string& text,
                                           int64_t count) const override {
    const Example example{with_masks(pieces_to_fill(tokenizer_, text)).tokens};
    std::vector<std::vector<Candidate>> blanks;
    const Tensor logits = model(collate(std::span(&example, 1)).input).value();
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

 private:
  Prompt with_masks(const std::vector<Ids>& pieces) const {
    Ids ids = pieces.front();
    for (size_t i = 1; i < pieces.size(); ++i) ids = joined({ids, {special_.mask}, pieces[i]});
    return prompt(ids);
  }
};

}  // namespace

TaskKind masked_task() {
  return {.name = "masked",
          .make = construct<Masked>,
          .families = {Family::kEncoder},
          .tokens = [](const Config&) { return std::vector<std::string>{SpecialTokens::kMask}; }};
}

}  // namespace tapeformer

#include "nn/generation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "autograd/tape.h"
#include "core/check.h"

namespace tapeformer {
namespace {

Tensor one_row(std::span<const int32_t> ids) {
  return Tensor::from_ints({1, std::ssize(ids)}, {ids.begin(), ids.end()});
}

// The logits after the last position of each sequence: [batch, vocabulary].
Tensor last_logits(const Transformer& model, const ModelInput& input, KvCache& cache) {
  const NoTape no_tape;
  const Var hidden = model.hidden(input, &cache);
  const int64_t length = hidden.shape()[1];
  return model.head(slice(hidden, 1, length - 1, length), input.hooks).value();
}

// The `count` likeliest tokens, best first. Ties go to the lower id.
std::vector<int32_t> likeliest(std::span<const float> logits, int64_t count) {
  if (!std::ranges::all_of(logits, [](float x) { return x < INFINITY; })) {
    fail("the model's logits are not finite, so there is nothing to choose from");
  }
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  count = std::min(count, std::ssize(ids));
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  ids.resize(count);
  return ids;
}

struct Hypothesis {
  std::vector<int32_t> tokens;
  double log_probability = 0;
  int32_t row = 0;  // of the batch that it was last scored in
};

// The search for one prompt.
class Beam {
 public:
  explicit Beam(int32_t row) : live_{{.row = row}} {}

  // Changes the row of `logits` that belongs to each live hypothesis.
  void apply(const DecodingRules& rules, const std::vector<int32_t>& prompt,
             const Tensor& logits) const {
    const int64_t vocabulary = logits.columns();
    for (const Hypothesis& hypothesis : live_) {
      std::vector<int32_t> tokens = prompt;
      tokens.insert(tokens.end(), hypothesis.tokens.begin(), hypothesis.tokens.end());
      rules.apply(logits.mutable_floats().subspan(hypothesis.row * vocabulary, vocabulary), tokens,
                  std::ssize(hypothesis.tokens));
    }
  }

  // Extends each live hypothesis by a token, and keeps the best. Each that ends narrows the beam.
  void advance(const Tensor& logits, const BeamOptions& options, bool last_step) {
    const int64_t vocabulary = logits.columns();
    const int64_t width = options.beams - ended_;
    std::vector<Hypothesis> candidates;
    for (const Hypothesis& parent : live_) {
      const auto row = logits.floats().subspan(parent.row * vocabulary, vocabulary);
      const std::vector<int32_t> best = likeliest(row, width);
      double total = 0;
      for (const float logit : row) total += std::exp(logit - row[best[0]]);
      for (const int32_t token : best) {
        if (row[token] == -INFINITY) continue;  // it is banned
        Hypothesis& child = candidates.emplace_back(parent);
        child.tokens.push_back(token);
        child.log_probability += row[token] - row[best[0]] - std::log(total);
      }
    }
    std::ranges::stable_sort(candidates, std::greater(), &Hypothesis::log_probability);
    candidates.resize(std::min(width, std::ssize(candidates)));
    live_.clear();
    for (Hypothesis& candidate : candidates) {
      const bool ends = candidate.tokens.back() == options.end_token;
      if (!ends && !last_step) {
        live_.push_back(std::move(candidate));
        continue;
      }
      ++ended_;
      // One that was cut off is a last resort: a loop has a high probability per token.
      const std::pair score(
          ends, candidate.log_probability / static_cast<double>(candidate.tokens.size()));
      if (score <= best_score_) continue;
      best_score_ = score;
      best_.assign(candidate.tokens.begin(), candidate.tokens.end() - (ends ? 1 : 0));
    }
  }

  std::vector<Hypothesis>& live() { return live_; }
  const std::vector<int32_t>& best() const { return best_; }

 private:
  std::vector<Hypothesis> live_;
  int64_t ended_ = 0;
  std::vector<int32_t> best_;
  std::pair<bool, double> best_score_ = {false, -INFINITY};
};

ModelInput batch_of(std::span<const Prompt> prompts, int64_t prefix) {
  const int64_t count = std::ssize(prompts);
  const auto stacked = [&](std::vector<int32_t> Prompt::*field) {
    std::vector<int32_t> ids;
    for (const Prompt& prompt : prompts) {
      check((prompt.*field).size() == (prompts[0].*field).size() && !prompt.blank,
            "beam_search: the prompts must be of one length, and have no blank");
      ids.insert(ids.end(), (prompt.*field).begin(), (prompt.*field).end());
    }
    return Tensor::from_ints({count, std::ssize(ids) / count}, ids);
  };
  const auto length = static_cast<int32_t>(prefix);
  return {.tokens = {.ids = stacked(&Prompt::tokens),
                     .prefix_lengths = Tensor::from_ints({count}, std::vector(count, length))},
          .source = {.ids = stacked(&Prompt::source)}};
}

}  // namespace

int32_t sample_token(std::span<const float> logits, const SamplingOptions& options,
                     Random& random) {
  check(!logits.empty(), "sample_token: there are no logits");
  if (options.temperature == 0) return likeliest(logits, 1).front();
  const std::vector<int32_t> ids =
      likeliest(logits, options.top_k > 0 ? options.top_k : std::ssize(logits));
  std::vector<double> cumulative;
  double total = 0;
  for (const int32_t id : ids) {
    total += std::exp((logits[id] - logits[ids[0]]) / options.temperature);
    cumulative.push_back(total);
  }
  const auto last =
      std::lower_bound(cumulative.begin(), cumulative.end() - 1, options.top_p * total);
  return ids[std::upper_bound(cumulative.begin(), last, random.uniform() * *last) -
             cumulative.begin()];
}

void DecodingRules::apply(std::span<float> logits, std::span<const int32_t> tokens,
                          int64_t written) const {
  const auto ban = [&](int32_t token) {
    if (token >= 0 && token < std::ssize(logits)) logits[token] = -INFINITY;
  };
  const auto ban_completion = [&](std::span<const int32_t> run) {
    const size_t start = run.size() - 1;
    if (start <= tokens.size() && std::ranges::equal(run.first(start), tokens.last(start)))
      ban(run.back());
  };
  if (repetition_penalty != 1) {
    const auto penalty = static_cast<float>(repetition_penalty);
    for (const int32_t token : std::set(tokens.begin(), tokens.end()))
      logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
  for (int64_t at = 0; no_repeat_ngram > 0 && at + no_repeat_ngram <= std::ssize(tokens); ++at)
    ban_completion(tokens.subspan(at, no_repeat_ngram));
  for (const std::vector<int32_t>& run : banned) {
    if (!run.empty()) ban_completion(run);
  }
  if (written == 0) std::ranges::for_each(banned_first, ban);
  if (std::ssize(tokens) < min_length || written < min_answer) std::ranges::for_each(ends, ban);
  if (forced_second && tokens.size() == 1) {
    for (int32_t token = 0; token < std::ssize(logits); ++token)
      logits[token] = token == *forced_second ? 0 : -INFINITY;
  }
}

Generator::Generator(const Transformer& model, Prompt prompt, const Hooks* hooks)
    : model_(model),
      hooks_(hooks),
      prompt_(std::move(prompt)),
      prefix_(std::ssize(prompt_.tokens) - (prompt_.blank ? 1 : 0)),
      answer_start_(std::ssize(prompt_.tokens)),
      cache_(model.config().context) {
  check(!prompt_.tokens.empty(), "a prompt needs at least one token");
}

void Generator::extend_prompt(std::span<const int32_t> tokens) {
  prompt_.tokens.insert(prompt_.tokens.end(), tokens.begin(), tokens.end());
  answer_start_ = std::ssize(prompt_.tokens);
}

std::span<const float> Generator::logits() {
  const int64_t count = std::ssize(prompt_.tokens);
  if (read_ == count) return logits_.floats();
  const int64_t context = model_.config().context;
  const int64_t dropped = std::max<int64_t>(0, count - context);
  if (dropped > 0 || !model_.can_use_cache()) {
    check(dropped == 0 || !prompt_.blank, "a blank cannot be filled past the context of {} tokens",
          context);
    cache_ = KvCache(context);
    read_ = dropped;
  }
  ModelInput input{.hooks = hooks_, .memory = prompt_.memory};
  input.source.ids = one_row(prompt_.source);
  input.tokens.ids = one_row(std::span(prompt_.tokens).subspan(read_));
  input.tokens.prefix_lengths = Tensor::from_ints({1}, {static_cast<int32_t>(prefix_ - dropped)});
  if (prompt_.blank) {
    std::vector<int32_t> positions;
    std::vector<int32_t> span_positions;
    for (int64_t i = read_; i < count; ++i) {
      positions.push_back(static_cast<int32_t>(i < prefix_ ? i : *prompt_.blank));
      span_positions.push_back(static_cast<int32_t>(i < prefix_ ? 0 : i - prefix_ + 1));
    }
    input.tokens.positions = one_row(positions);
    input.tokens.span_positions = one_row(span_positions);
  }
  logits_ = last_logits(model_, input, cache_);
  if (model_.decoding_rules)
    model_.decoding_rules->apply(logits_.mutable_floats(), prompt_.tokens, count - answer_start_);
  read_ = count;
  return logits_.floats();
}

std::vector<std::vector<int32_t>> beam_search(const Transformer& model,
                                              std::span<const Prompt> prompts,
                                              const BeamOptions& options) {
  check(options.beams > 0, "beam_search: needs at least one beam");
  if (prompts.empty()) return {};
  const int64_t length = std::ssize(prompts[0].tokens);
  ModelInput input = batch_of(prompts, length);
  const int64_t steps = std::min(options.max_tokens, model.config().context - length + 1);
  KvCache cache(length + steps - 1);
  std::vector<Beam> beams;
  beams.reserve(prompts.size());
  for (int32_t row = 0; row < std::ssize(prompts); ++row) beams.emplace_back(row);

  for (int64_t step = 1; step <= steps; ++step) {
    const Tensor logits = last_logits(model, input, cache);
    std::vector<int32_t> parents;
    std::vector<int32_t> next;
    std::vector<Prompt> whole;
    for (Beam& beam : beams) {
      if (model.decoding_rules)
        beam.apply(*model.decoding_rules, prompts[&beam - beams.data()].tokens, logits);
      beam.advance(logits, options, step == steps);
      for (Hypothesis& hypothesis : beam.live()) {
        parents.push_back(std::exchange(hypothesis.row, static_cast<int32_t>(next.size())));
        next.push_back(hypothesis.tokens.back());
        if (model.can_use_cache()) continue;
        std::vector<int32_t>& tokens = whole.emplace_back(prompts[&beam - beams.data()]).tokens;
        tokens.insert(tokens.end(), hypothesis.tokens.begin(), hypothesis.tokens.end());
      }
    }
    if (next.empty()) break;
    if (!whole.empty()) {
      cache = KvCache(length + step);
      input = batch_of(whole, length);
      continue;
    }
    cache.select_rows(parents);
    input = {.tokens = {.ids = Tensor::from_ints({std::ssize(next), 1}, next)}};
  }
  std::vector<std::vector<int32_t>> results;
  results.reserve(beams.size());
  for (const Beam& beam : beams) results.push_back(beam.best());
  return results;
}

}  // namespace tapeformer

#include "nn/generation.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "core/check.h"
#include "nn/sampling.h"

namespace tapeformer {
namespace {

// A row of the batch, or a candidate for one: the row `parent` followed by `token`.
struct Hypothesis {
  int64_t prompt = 0;
  double log_probability = 0;  // of its answer; only a beam search counts it
  int32_t parent = 0, token = 0;
};

// The generation loop. Each prompt has up to `beams` rows, which are neighbours in the batch.
// Sampling and greedy decoding are the case of one row, which proposes one token.
class Search {
 public:
  // Row i of the generator holds the prompt prompts[i], and its result goes to results[prompts[i]].
  Search(Generator& generator, std::span<const int64_t> prompts, const GenerationOptions& options,
         std::span<Continuation> results)
      : generator_(generator), options_(options), results_(results) {
    for (const int64_t prompt : prompts) live_.push_back({prompt});
    if (const auto& rules = generator.model().decoding_rules; rules && options.beams > 1)
      rules_ = rules->beams;
  }

  void run() {
    while (keep(rows_that_go_on()) && keep(best_candidates())) {
      for (int32_t row = 0; row < std::ssize(live_); ++row) {
        generator_.append(live_[row].token, row);
        if (options_.on_token && options_.beams == 1) options_.on_token(draft(row));
      }
    }
  }

 private:
  struct Finished {
    std::multiset<double> scores;  // of the best so far, one for each beam at most
    std::pair<bool, double> best_score;
  };

  Draft draft(int32_t row) const {
    return {live_[row].prompt, generator_.tokens(row), generator_.answer(row)};
  }

  // Makes these the batch. Returns false if there are none.
  bool keep(std::vector<Hypothesis> kept) {
    if (kept.empty()) return false;
    std::vector<int32_t> parents(kept.size());
    std::ranges::transform(kept, parents.begin(), &Hypothesis::parent);
    generator_.select_rows(parents);
    live_ = std::move(kept);
    return true;
  }

  std::vector<Hypothesis> rows_that_go_on() {
    std::vector<Hypothesis> kept;
    for (int32_t row = 0; row < std::ssize(live_); ++row) {
      live_[row].parent = row;
      const int64_t length = std::ssize(generator_.answer(row));
      const bool stops = length > 0 && options_.stop && options_.stop(draft(row));
      if (stops || length >= options_.max_tokens || !generator_.can_read(row, options_.slide)) {
        finish(live_[row], length, stops);
      } else {
        kept.push_back(live_[row]);
      }
    }
    return kept;
  }

  // The best of each prompt's candidates, less those that end.
  std::vector<Hypothesis> best_candidates() {
    std::vector<Hypothesis> kept, candidates;
    for (int32_t row = 0; row < std::ssize(live_); candidates.clear()) {
      const int64_t prompt = live_[row].prompt;
      const int64_t length = std::ssize(generator_.answer(row)) + 1;
      // Each answer that ends narrows the beam, unless the model's rules refill it.
      const int64_t width = options_.beams - (rules_ ? 0 : std::ssize(finished_[prompt].scores));
      const int64_t spare = rules_ ? std::ssize(options_.ends) : 0;
      for (; row < std::ssize(live_) && live_[row].prompt == prompt; ++row)
        propose(row, width + spare, candidates);
      std::ranges::stable_sort(candidates, std::greater(), &Hypothesis::log_probability);
      if (!rules_) candidates.resize(std::min<int64_t>(width, std::ssize(candidates)));
      const int64_t first = std::ssize(kept);
      for (int64_t i = 0; i < std::ssize(candidates) && std::ssize(kept) < first + width; ++i) {
        if (std::ranges::count(options_.ends, candidates[i].token) == 0) {
          kept.push_back(candidates[i]);
        } else if (i < width) {
          finish(candidates[i], length, true);
        }
      }
      if (rules_ && first < std::ssize(kept) && is_settled(*rules_, kept[first], length))
        kept.resize(first);
    }
    return kept;
  }

  // Whether a prompt's search is over, given the best of its open answers. Those that have reached
  // the limit go on to be finished.
  bool is_settled(const BeamRules& rules, const Hypothesis& best, int64_t length) {
    const std::multiset<double>& scores = finished_[best.prompt].scores;
    const int64_t context = generator_.model().config().context;
    const bool is_full = !options_.slide && std::ssize(generator_.tokens(best.parent)) >= context;
    if (std::ssize(scores) < options_.beams || length >= options_.max_tokens || is_full)
      return false;
    if (rules.stop == BeamRules::kWhenHopeless && rules.length_penalty > 0)
      length = std::min(options_.max_tokens, context);
    return rules.stop == BeamRules::kAtOnce || score_of(best, length) <= *scores.begin();
  }

  double score_of(const Hypothesis& hypothesis, int64_t scored_tokens) const {
    const auto tokens = static_cast<double>(std::max<int64_t>(1, scored_tokens));
    return hypothesis.log_probability / std::pow(tokens, rules_ ? rules_->length_penalty : 1);
  }

  // Adds the tokens that may follow a row.
  void propose(int32_t row, int64_t width, std::vector<Hypothesis>& candidates) {
    if (rules_) {
      logits_ = generator_.log_probabilities(row);
    } else {
      const std::span<const float> given = generator_.logits(row);
      logits_.assign(given.begin(), given.end());
    }
    for (const LogitFilter& filter : options_.filters) filter(logits_, draft(row));
    const int64_t prompt = live_[row].prompt;
    if (options_.beams == 1) {
      const int32_t token =
          options_.sampling.temperature == 0
              ? likeliest_token(logits_)
              : sample_token(logits_, options_.sampling, options_.randoms[prompt]);
      candidates.push_back({prompt, 0, row, token});
      return;
    }
    const std::vector<int32_t> best = likeliest_tokens(logits_, width);
    double total = 0;
    if (!rules_) {
      for (const float logit : logits_) total += std::exp(logit - logits_[best[0]]);
    }
    for (const int32_t token : best) {
      if (logits_[token] == -INFINITY) continue;  // it is banned
      const double own =
          rules_ ? logits_[token] : logits_[token] - logits_[best[0]] - std::log(total);
      candidates.push_back({prompt, live_[row].log_probability + own, row, token});
    }
  }

  // The answer in the parent's row becomes its prompt's result, if it is the best so far. One that
  // was cut off is a last resort, since text that repeats itself has a high probability per token.
  // transformers lets it compete.
  void finish(const Hypothesis& hypothesis, int64_t scored_tokens, bool ended) {
    const std::pair score(ended || rules_.has_value(), score_of(hypothesis, scored_tokens));
    Finished& finished = finished_[hypothesis.prompt];
    const bool is_first = finished.scores.empty();
    finished.scores.insert(score.second);
    if (std::ssize(finished.scores) > options_.beams)
      finished.scores.erase(finished.scores.begin());
    if (!is_first && score <= finished.best_score) return;
    finished.best_score = score;
    const std::span<const int32_t> answer = generator_.answer(hypothesis.parent);
    results_[hypothesis.prompt] = {{answer.begin(), answer.end()}, ended};
  }

  Generator& generator_;
  const GenerationOptions& options_;
  std::span<Continuation> results_;
  std::optional<BeamRules> rules_;
  std::vector<Hypothesis> live_;          // one for each row of the generator
  std::map<int64_t, Finished> finished_;  // by prompt
  std::vector<float> logits_;
};

// Checks the options, and returns the prompts' indices.
std::vector<int64_t> checked_indices(int64_t prompts, const GenerationOptions& options) {
  const bool samples = options.sampling.temperature != 0;
  check(options.beams > 0, "generate: needs at least one beam");
  check(options.beams == 1 || !samples, "generate: a beam search needs a temperature of 0");
  check(!samples || std::ssize(options.randoms) == prompts,
        "generate: sampling needs a Random for each of the {} prompts, and there are {}", prompts,
        options.randoms.size());
  std::vector<int64_t> indices(prompts);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

int64_t length_of(const Prompt& prompt) {
  return std::ssize(prompt.tokens) + std::ssize(prompt.source);
}

// Whether a batch has room for one more prompt, which is at least as long as those in it.
bool has_room(const Transformer& model, std::span<const Prompt> batch, const Prompt& next,
              const GenerationOptions& options) {
  constexpr int64_t kMostRows = 128, kMostFloats = int64_t{1} << 27;
  const ModelConfig& config = model.config();
  const Prompt& first = batch.front();
  // While any row is past the context, all are read in full for each token.
  const int64_t tokens = std::min<int64_t>(options.max_tokens, INT32_MAX);
  const auto overflow = [&](const Prompt& prompt) {
    return std::max<int64_t>(0, std::ssize(prompt.tokens) + tokens - config.context);
  };
  if (options.slide && overflow(next) > 2 * overflow(first)) return false;
  if (next.tokens.size() != first.tokens.size() && model.can_use_cache() && !model.can_pad_left())
    return false;
  // A position's keys and values, with room to grow and to be reordered, and a block's activations.
  const int64_t per_position = 6 * config.layers * config.head_layout().key_width() +
                               8 * config.width + 2 * config.inner_width();
  const int64_t positions = std::min(config.context, length_of(next) + tokens) +
                            (next.memory ? next.memory.rows() : std::ssize(next.source));
  const int64_t rows = (std::ssize(batch) + 1) * options.beams;
  return rows <= kMostRows && rows * (positions * per_position + *config.vocab_size) <= kMostFloats;
}

// How many of these prompts, shortest first, go in one batch. Cutting a batch saves reading the
// padding of the shorter prompts. It costs one more pass over the weights for each token written.
size_t worth_batching(std::span<const Prompt> prompts, const GenerationOptions& options) {
  constexpr int64_t kPassInTokens = 16;  // a pass takes about as long as reading so many
  int64_t most_saved = kPassInTokens * std::clamp<int64_t>(options.max_tokens, 8, 32);
  size_t best = prompts.size();
  for (size_t count = 1; count < prompts.size(); ++count) {
    const int64_t saved =
        static_cast<int64_t>(count) * (length_of(prompts.back()) - length_of(prompts[count - 1]));
    if (saved <= most_saved) continue;
    most_saved = saved;
    best = count;
  }
  return best == prompts.size() ? best : worth_batching(prompts.first(best), options);
}

// Neighbours that are the same prompt, as when each gets several samples, are read only once.
Generator generator_for(const Transformer& model, std::span<const Prompt> batch,
                        const GenerationOptions& options, const Hooks* hooks) {
  std::vector<Prompt> distinct;
  std::vector<int32_t> rows;
  for (const Prompt& prompt : batch) {
    const bool repeats = options.max_tokens > 0 && !distinct.empty() && !prompt.memory &&
                         !prompt.blank && !distinct.back().blank &&
                         prompt.tokens == distinct.back().tokens &&
                         prompt.source == distinct.back().source;
    if (!repeats) distinct.push_back(prompt);
    rows.push_back(static_cast<int32_t>(distinct.size() - 1));
  }
  Generator generator(model, distinct, hooks);
  const auto fits = [&](int32_t row) { return generator.can_read(row, options.slide); };
  if (distinct.size() < batch.size() && std::ranges::all_of(rows, fits)) generator.logits();
  generator.select_rows(rows);
  return generator;
}

}  // namespace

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

std::vector<Continuation> generate(Generator& generator, const GenerationOptions& options) {
  std::vector<Continuation> results(generator.rows());
  Search(generator, checked_indices(generator.rows(), options), options, results).run();
  return results;
}

std::vector<Continuation> generate(const Transformer& model, std::span<const Prompt> prompts,
                                   const GenerationOptions& options, const Hooks* hooks) {
  std::vector<int64_t> order = checked_indices(std::ssize(prompts), options);
  std::ranges::stable_sort(order, {}, [&](int64_t i) { return length_of(prompts[i]); });
  std::vector<Continuation> results(prompts.size());
  for (auto next = order.begin(); next != order.end();) {
    const auto first = next;
    std::vector<Prompt> batch = {prompts[*next++]};
    while (hooks == nullptr && next != order.end() &&
           has_room(model, batch, prompts[*next], options))
      batch.push_back(prompts[*next++]);
    // A few that only lack room would take as long as many, so the last two batches are evened out.
    const auto left = static_cast<size_t>(order.end() - next);
    if (left > 0 && 2 * left < batch.size() &&
        has_room(model, {&batch.back(), 1}, prompts[*next], options))
      batch.resize((batch.size() + left) / 2);
    batch.resize(worth_batching(batch, options));
    next = first + std::ssize(batch);
    Generator generator = generator_for(model, batch, options, hooks);
    Search(generator, {first, next}, options, results).run();
    if (options.on_batch) options.on_batch(next - order.begin());
  }
  return results;
}

}  // namespace tapeformer

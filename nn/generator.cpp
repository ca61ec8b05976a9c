// Lays out a Generator's rows as a batch. With a cache they are padded on the left, so that each
// step adds one column to all of them. Without one they are padded on the right, as in training.

#include <algorithm>
#include <utility>

#include "autograd/ops.h"
#include "autograd/tape.h"
#include "core/check.h"
#include "nn/generation.h"

namespace tapeformer {
namespace {

// i32 [rows]
template <typename Rows, typename Value>
Tensor for_each_row(const Rows& rows, const Value& value) {
  std::vector<int32_t> values;
  values.reserve(rows.size());
  for (const auto& row : rows) values.push_back(static_cast<int32_t>(value(row)));
  return Tensor::from_ints({std::ssize(rows)}, values);
}

}  // namespace

Generator::Generator(const Transformer& model, std::span<const Prompt> prompts, const Hooks* hooks)
    : model_(model), hooks_(hooks) {
  check(model.config().predicts_tokens(), "a model of labels or vectors cannot generate tokens");
  check(model.config().family != Family::kEncoder,
        "an encoder's tokens all see each other, so it cannot generate");
  for (const Prompt& prompt : prompts) {
    check(!prompt.tokens.empty(), "a prompt needs at least one token");
    check(
        model.config().family != Family::kEncoderDecoder || prompt.memory || !prompt.source.empty(),
        "an encoder-decoder's prompt needs a source");
    check(!prompt.memory == !prompts[0].memory, "all the prompts must have a memory, or none");
    const int64_t length = std::ssize(prompt.tokens);
    rows_.push_back({prompt, length - (prompt.blank ? 1 : 0), length});
  }
}

bool Generator::can_read(int64_t row, bool slide) const {
  const Prompt& prompt = rows_.at(row).prompt;
  return std::ssize(prompt.tokens) <= model_.config().context ||
         (slide && !prompt.blank && prompt.source.empty() && !prompt.memory);
}

std::span<const float> Generator::logits(int64_t row) {
  if (!has_read_all_) read();
  return logits_.floats().subspan(rows_.at(row).slot * logits_.columns(), logits_.columns());
}

std::vector<float> Generator::log_probabilities(int64_t row) {
  check(model_.decoding_rules && model_.decoding_rules->beams, "the model has no BeamRules");
  const size_t size = logits(row).size();
  const auto plain = plain_log_probabilities_.floats().subspan(rows_[row].slot * size, size);
  std::vector<float> result(plain.begin(), plain.end());
  model_.decoding_rules->apply(result, tokens(row), std::ssize(answer(row)));
  return result;
}

void Generator::append(int32_t token, int64_t row) {
  rows_.at(row).prompt.tokens.push_back(token);
  has_read_all_ = false;
}

void Generator::extend_prompt(std::span<const int32_t> tokens, int64_t row) {
  for (const int32_t token : tokens) append(token, row);
  rows_.at(row).answer_start = std::ssize(rows_[row].prompt.tokens);
}

// The cache follows at the next `read`, so it is copied at most once for each token.
void Generator::select_rows(std::span<const int32_t> rows) {
  int32_t next = 0;
  const auto stays = [&](int32_t row) { return row == next++; };
  if (rows.size() == rows_.size() && std::ranges::all_of(rows, stays)) return;
  std::vector<Row> selected;
  selected.reserve(rows.size());
  for (const int32_t row : rows) selected.push_back(rows_.at(row));
  rows_ = std::move(selected);
}

// Whether every row has the same number of new tokens, and still fits the context.
bool Generator::cache_can_go_on() const {
  return cache_ && std::ranges::all_of(rows_, [&](const Row& row) {
           return row.end() == rows_[0].end() && row.end() > cache_->length() &&
                  std::ssize(row.prompt.tokens) <= model_.config().context;
         });
}

void Generator::start_over() {
  const int64_t context = model_.config().context;
  const auto length = [](const Row& row) { return std::ssize(row.prompt.tokens); };
  const int64_t shortest = length(*std::ranges::min_element(rows_, {}, length));
  const int64_t longest = length(*std::ranges::max_element(rows_, {}, length));
  cache_.reset();
  if (longest <= context && model_.can_use_cache() &&
      (shortest == longest || model_.can_pad_left()))
    cache_.emplace(context + longest - shortest);
  for (Row& row : rows_) {
    check(length(row) <= context || !row.prompt.blank,
          "a blank cannot be filled past the context of {} tokens", context);
    row.shift = cache_ ? longest - length(row) : std::min<int64_t>(0, context - length(row));
  }
}

Sequences Generator::columns_from(int64_t first) const {
  const int64_t end = std::ranges::max_element(rows_, {}, &Row::end)->end();
  // i32 [rows, end - first]: a value for each token, and 0 for padding.
  const auto for_each_token = [&](const auto& value) {
    std::vector<int32_t> values;
    for (const Row& row : rows_) {
      for (int64_t column = first; column < end; ++column) {
        const bool is_token = column >= row.shift && column < row.end();
        values.push_back(is_token ? static_cast<int32_t>(value(row, column - row.shift)) : 0);
      }
    }
    return Tensor::from_ints({rows(), end - first}, values);
  };
  const auto any_row = [&](const auto& test) { return std::ranges::any_of(rows_, test); };

  Sequences batch;
  batch.ids = for_each_token([](const Row& row, int64_t i) { return row.prompt.tokens[i]; });
  batch.prefix_lengths = for_each_row(
      rows_, [](const Row& row) { return std::max<int64_t>(0, row.prefix + row.shift); });
  if (any_row([](const Row& row) { return row.shift > 0; }))
    batch.left_padding = for_each_row(rows_, [](const Row& row) { return row.shift; });
  if (any_row([&](const Row& row) { return row.end() < end; }))
    batch.lengths = for_each_row(rows_, [](const Row& row) { return row.end(); });
  if (any_row([](const Row& row) { return row.prompt.blank.has_value(); })) {
    // In GLM, all of a span has the position of its blank, and a second position counts within it.
    const auto in_span = [](const Row& row, int64_t i) {
      return row.prompt.blank && i >= row.prefix;
    };
    batch.positions = for_each_token([&](const Row& row, int64_t i) {
      return in_span(row, i) ? row.prompt.blank.value_or(0) : i + std::min<int64_t>(0, row.shift);
    });
    batch.span_positions = for_each_token(
        [&](const Row& row, int64_t i) { return in_span(row, i) ? i - row.prefix + 1 : 0; });
  }
  return batch;
}

void Generator::add_sources(ModelInput& input) const {
  if (rows_[0].prompt.memory) {
    std::vector<Var> memories;
    memories.reserve(rows_.size());
    for (const Row& row : rows_) memories.emplace_back(row.prompt.memory);
    input.memory = concat(memories, 0).value();
    return;
  }
  const auto length = [](const Row& row) { return std::ssize(row.prompt.source); };
  const int64_t longest = length(*std::ranges::max_element(rows_, {}, length));
  std::vector<int32_t> ids(rows() * longest);
  for (int64_t i = 0; i < rows(); ++i)
    std::ranges::copy(rows_[i].prompt.source, ids.begin() + i * longest);
  input.source.ids = Tensor::from_ints({rows(), longest}, ids);
  if (length(*std::ranges::min_element(rows_, {}, length)) < longest)
    input.source.lengths = for_each_row(rows_, length);
}

void Generator::read() {
  check(!rows_.empty(), "a generator with no rows has no logits");
  const NoTape no_tape;
  std::vector<int32_t> slots(rows_.size());
  std::ranges::transform(rows_, slots.begin(), &Row::slot);
  for (int32_t i = 0; i < rows(); ++i) rows_[i].slot = i;
  if (!cache_can_go_on()) {
    start_over();
  } else if (cache_ &&
             (rows() != logits_.rows() || !std::ranges::equal(slots, rows_, {}, {}, &Row::slot))) {
    cache_->select_rows(slots);
  }

  // A pass that throws may have half written the cache, so it is put back only afterwards.
  std::optional<KvCache> cache = std::exchange(cache_, std::nullopt);
  const int64_t first = cache ? cache->length() : 0;
  ModelInput input{.tokens = columns_from(first), .hooks = hooks_};
  if (first == 0 && model_.config().family == Family::kEncoderDecoder) add_sources(input);
  const Var hidden = model_.hidden(input, cache ? &*cache : nullptr);
  const int64_t columns = hidden.shape()[1];
  const Tensor last = for_each_row(
      rows_, [&](const Row& row) { return row.slot * columns + row.end() - first - 1; });
  const Var all = reshape(hidden, {rows() * columns, hidden.shape()[2]});
  logits_ = model_.head(embedding(all, last.reshaped({rows(), 1})), hooks_).value();
  if (model_.decoding_rules && model_.decoding_rules->beams)
    plain_log_probabilities_ = log_softmax(Var(logits_)).value();
  for (int64_t row = 0; model_.decoding_rules && row < rows(); ++row) {
    model_.decoding_rules->apply(
        logits_.mutable_floats().subspan(row * logits_.columns(), logits_.columns()), tokens(row),
        std::ssize(answer(row)));
  }
  cache_ = std::move(cache);
  has_read_all_ = true;
}

}  // namespace tapeformer

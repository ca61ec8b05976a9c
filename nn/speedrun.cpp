// This uses only the public interface, so it can be copied as the start of a block of your own.

#include "nn/speedrun.h"

#include <optional>
#include <vector>

namespace tapeformer {
namespace {

// Adam moves each weight by about its learning rate. Parameters that start at zero are multiplied
// by this, and so learn this much faster.
constexpr float kHaste = 3;

// From [batch, length, ...] to the values of the tokens one place earlier. The first gets zeros.
Var previous(const Var& x, const Cache& cache, const Pass& pass) {
  const Var all = cache(x, pass);
  const int64_t end = all.shape()[1];
  const Var zeros(Tensor::zeros(x.shape().with(1, 1), all.value().dtype()));
  return slice(concat({zeros, all}, 1), 1, end - x.shape()[1], end);
}

// x + mix * (the previous token's x), with a trained mix for each column.
class TokenShift : public Module {
 public:
  TokenShift(const Module& parent, std::string_view name, const ModelConfig& config)
      : Module(parent, name), cache_(*this, "earlier") {
    if (!config.keys.get<bool>("token_shift")) return;
    mix_ = declare("mix", {config.width}, ParameterGroup::kVector, Init());
    add_cost({.saved_operands = static_cast<double>(config.width)});
  }

  Var operator()(const Var& x, const Pass& pass) const {
    if (!mix_) return x;
    return x + previous(x, cache_, pass) * cast(mix_.var() * kHaste, x.value().dtype());
  }

 private:
  Cache cache_;
  Parameter mix_;
};

// A vector for each pair of a token and the one before it. Pairs share rows: each previous token
// has a scattered place in the table, from which the token's id counts on.
class BigramTable : public Module {
 public:
  BigramTable(const Module& parent, std::string_view name, const ModelConfig& config, int64_t rows)
      : Module(parent, name),
        table_(*this, "table", rows, config.width, 0, true),
        cache_(*this, "earlier"),
        starts_(*config.vocab_size + 1) {
    constexpr int64_t kLargePrime = 2'654'435'761;
    for (int64_t id = 0; id < std::ssize(starts_); ++id)
      starts_[id] = static_cast<float>(id * kLargePrime % (rows - *config.vocab_size + 1));
  }

  // The arithmetic is in ops, so that an export can follow it.
  Var operator()(const Pass& pass) const {
    const Var ids = cast(Var(pass.ids), DType::kF32);
    const Var before = cast(previous(ids + 1, cache_, pass), DType::kI32);  // 0 at the start
    const Var starts(Tensor::from_floats({std::ssize(starts_), 1}, starts_));
    const Var rows = reshape(embedding(starts, before.value()), ids.shape()) + ids;
    return table_(cast(rows, DType::kI32).value(), kHaste);
  }

 private:
  Embedding table_;
  Cache cache_;
  std::vector<float> starts_;
};

int64_t bigram_rows(const ModelConfig& config) {
  constexpr int64_t kMostRows = 1 << 24;  // f32 counts exactly up to here
  const int64_t each = config.keys.get<int64_t>("bigram_rows");
  if (each < 0 || each > kMostRows / *config.vocab_size) {
    throw ConfigError({"model.bigram_rows"}, "model.bigram_rows must be from 0 to " +
                                                 std::to_string(kMostRows / *config.vocab_size) +
                                                 " at this vocabulary");
  }
  return each * *config.vocab_size;
}

}  // namespace

BlockFunction speedrun_block(const Module& parent, std::string_view name, const ModelConfig& config,
                             const BlockOptions& options) {
  // Attention's values gain a vector that depends on the token alone.
  const auto attention = [&](const Module& block, std::string_view own) -> SublayerFunction {
    const TokenShift shift(block, "attention_shift", config);
    const Attention attend(block, own, config, options);
    std::optional<Embedding> values;
    if (config.keys.get<bool>("value_embeddings"))
      values.emplace(block, "values", *config.vocab_size, config.head_layout().key_width(), 0.5F,
                     true);
    return [=](const Var& x, const Pass& pass) {
      return attend(shift(x, pass), pass, values ? (*values)(pass.ids) : Var());
    };
  };
  // Only the last FFN's output gains the bigram's vector. Any earlier, it drowns the induction
  // head.
  const auto ffn = [&](const Module& block, std::string_view own) -> SublayerFunction {
    const TokenShift shift(block, "ffn_shift", config);
    const SublayerFunction feed = config.experts > 1
                                      ? SublayerFunction(Experts(block, own, config, options))
                                      : FeedForward(block, own, config, options);
    std::optional<BigramTable> bigrams;
    if (const int64_t rows = bigram_rows(config); rows > 0 && options.layer == options.layers - 1)
      bigrams.emplace(block, "bigrams", config, rows);
    return [=](const Var& x, const Pass& pass) {
      const Var y = feed(shift(x, pass), pass);
      return bigrams ? y + (*bigrams)(pass) : y;
    };
  };
  return Block(parent, name, config, options,
               {attention, options.ffn ? SublayerMaker(ffn) : SublayerMaker()});
}

BlockTraits speedrun_traits() {
  return {.keys = {{"token_shift", true}, {"value_embeddings", true}, {"bigram_rows", 6}},
          .cache = true};
}

}  // namespace tapeformer

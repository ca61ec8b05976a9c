// The tapeformer program with two more blocks, written with the public headers alone: a copy of the
// standard one, and the one that docs/extending.md shows.

#include <optional>

#include "train/tapeformer.h"

using namespace tapeformer;

class CopiedBlock : public Module {
 public:
  CopiedBlock(const Module& parent, std::string_view name, const ModelConfig& config,
              const BlockOptions& options)
      : Module(parent, name),
        around_attention_(*this, "attention", config, options),
        attention_(*this, "attention", config, options) {
    if (options.ffn) {
      around_ffn_.emplace(*this, "ffn", config, options, options.sublayers() - 1);
      if (config.experts > 1) {
        ffn_ = Experts(*this, "ffn", config, options);
      } else {
        ffn_ = FeedForward(*this, "ffn", config, options);
      }
    }
    if (options.cross_attention) {
      around_cross_attention_.emplace(*this, "cross_attention", config, options, 1);
      cross_attention_ = Attention(*this, "cross_attention", config, options, Attention::kMemory);
    }
  }

  Stream operator()(Stream x, const Pass& pass) const {
    const auto through = [&](const Residual& around, const auto& layer) {
      x = around(
          std::move(x), [&](const Var& h) { return layer(h, pass); }, pass);
    };
    through(around_attention_, attention_);
    if (around_cross_attention_) through(*around_cross_attention_, cross_attention_);
    if (pass.first_only) x = Stream(slice(x.value(), 1, 0, 1));
    if (around_ffn_) through(*around_ffn_, ffn_);
    return x;
  }

 private:
  Residual around_attention_;
  Attention attention_;
  std::optional<Residual> around_cross_attention_, around_ffn_;
  SublayerFunction cross_attention_, ffn_;
};

// Attention in which one short vector for each token is the key and the value of every head.
class SharedAttention : public Module {
 public:
  SharedAttention(const Module& parent, std::string_view name, const ModelConfig& config,
                  const BlockOptions& options)
      : Module(parent, name),
        heads_(config.heads),
        size_(config.keys.get<int64_t>("shared_size")),
        query_(*this, "query", config.width, heads_ * size_),
        shared_(*this, "shared", config.width, size_),
        out_(*this, "out", heads_ * size_, config.width),
        rope_(config, options),
        cache_(*this, "cache") {}

  Var operator()(const Var& x, const Pass& pass) const {
    const int64_t batch = x.shape()[0], length = x.shape()[1];
    const Var queries = rope_(reshape(query_(x), {batch, length, heads_, size_}), pass);
    const Var values = reshape(shared_(x), {batch, length, 1, size_});
    const Var both = cache_(concat({rope_(values, pass), values}, 2), pass);
    const Var mixed = attend(*this, queries, slice(both, 2, 0, 1), slice(both, 2, 1, 2), pass);
    return out_(reshape(mixed, {batch, length, heads_ * size_}));
  }

 private:
  int64_t heads_, size_;
  Linear query_, shared_, out_;
  Rope rope_;
  Cache cache_;
};

BlockFunction shared_block(const Module& parent, std::string_view name, const ModelConfig& config,
                           const BlockOptions& options) {
  const auto attention = [&](const Module& block, std::string_view own_name) {
    return SharedAttention(block, own_name, config, options);
  };
  return Block(parent, name, config, options, {.attention = attention});
}

int main(int argc, char** argv) {
  register_block<CopiedBlock>("copied", {.cache = true, .first_only = true});
  register_block("shared", shared_block,
                 {.keys = {{"shared_size", 16}}, .cache = true, .version = "1"});
  return run_program(argc, argv);
}

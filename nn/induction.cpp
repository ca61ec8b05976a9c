#include "nn/induction.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "nn/stack.h"

namespace tapeformer {
namespace {

// The circuit's weights are this large, and the random ones beside them are made this much smaller.
constexpr float kWire = 0.4F, kQuiet = 0.3F;

// The columns of the stream that the circuit uses. The rest are left to the model.
struct Channels {
  explicit Channels(const ModelConfig& config)
      : constants(std::max<int64_t>(1, config.width / 32)),
        size(std::min(config.head_layout().size / 2, config.width / 4)),
        token(constants),
        previous(config.width - size) {}

  int64_t constants;  // the first columns, which are the same for every token
  int64_t size;       // of a code, which is a part of a token's random embedding
  int64_t token;      // where this token's code starts
  int64_t previous;   // where the first block writes that of the token before
};

// Head 0 of one block. Rows are the head's own columns, and columns are the stream's.
class FirstHead {
 public:
  FirstHead(const ModelConfig& config, const Parameters& parameters, int64_t layer)
      : heads_(config.head_layout()), width_(config.width) {
    const auto find = [&](std::string_view name) {
      const Parameter found =
          parameters.find(fmt::format("decoder.blocks.{}.attention.{}.weight", layer, name));
      return found ? found.var().value().mutable_floats() : std::span<float>();
    };
    qkv_ = find("qkv");
    out_ = find("out");
    if (std::ssize(qkv_) != heads_.packed_width() * width_ ||
        std::ssize(out_) != width_ * heads_.query_width()) {
      refuse(
          "model.induction_init needs the standard attention, which the block '{}' lacks. Set "
          "it to false",
          config.block);
    }
    for (int64_t row = 0; row < heads_.size; ++row) {
      for (int64_t column = 0; column < width_; ++column) {
        query(row, column) *= kQuiet;
        key(row, column) *= kQuiet;
      }
    }
    // Normalised queries and keys could not otherwise single out one token.
    constexpr float kGain = 1.6F;
    std::ranges::fill(find("query_norm"), kGain);
    std::ranges::fill(find("key_norm"), kGain);
  }

  float& query(int64_t row, int64_t column) { return qkv_[row * width_ + column]; }
  float& key(int64_t row, int64_t column) { return query(heads_.query_width() + row, column); }
  float& value(int64_t row, int64_t column) { return key(heads_.key_width() + row, column); }
  float& output(int64_t row, int64_t column) { return out_[column * heads_.query_width() + row]; }

 private:
  Heads heads_;
  int64_t width_;
  std::span<float> qkv_, out_;
};

// RoPE turns the columns i and i + size / 2 by an angle for each place. The queries and keys are
// constants, and the keys are turned one place ahead, so they line up best with the next query.
void look_one_back(FirstHead head, const ModelConfig& config, float stream_scale) {
  constexpr double kSmallestAngle = 0.2;  // slower pairs cannot tell neighbours apart
  const Channels channels(config);
  const int64_t pairs = config.head_layout().size / 2;
  const float weight = 4 * kWire / static_cast<float>(channels.constants);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double angle =
        std::pow(config.rope_base[0], -static_cast<double>(pair) / static_cast<double>(pairs));
    if (angle < kSmallestAngle) break;
    for (int64_t column = 0; column < channels.constants; ++column) {
      head.query(pair, column) += weight;
      head.key(pair, column) += weight * static_cast<float>(std::cos(angle));
      head.key(pairs + pair, column) += weight * static_cast<float>(std::sin(angle));
    }
  }
  for (int64_t i = 0; i < channels.size; ++i) {
    head.value(i, channels.token + i) += kWire;
    head.output(i, channels.previous + i) = 0.8F / kWire * stream_scale;  // nearly at full size
  }
}

// A token attends to those whose previous token is the same as itself, and copies them. The codes
// go into the pairs that RoPE turns most slowly, so that distance hardly matters.
void match_and_copy(FirstHead head, const ModelConfig& config, float stream_scale) {
  const Channels channels(config);
  const int64_t size = config.head_layout().size;
  for (int64_t i = 0; i < channels.size; ++i) {
    const int64_t row = (i % 2 == 0 ? size / 2 : size) - 1 - i / 2;
    head.query(row, channels.token + i) += kWire;
    head.key(row, channels.previous + i) += kWire;
  }
  for (int64_t row = 0; row < size; ++row) {
    for (int64_t column = 0; column < config.width; ++column)
      head.output(row, column) = head.value(row, column) * stream_scale;
  }
}

}  // namespace

void wire_induction_head(const ModelConfig& config, const Parameters& parameters) {
  const Channels channels(config);
  const float deviation = embedding_deviation(config);
  const std::span<float> table = parameters.find("embedding.weight").var().value().mutable_floats();
  for (int64_t token = 0; token < *config.vocab_size; ++token) {
    const std::span<float> row = table.subspan(token * config.width, config.width);
    std::ranges::fill(row.first(channels.constants), 3 * deviation);
    std::ranges::fill(row.last(channels.size), 0.0F);
  }

  const float stream_scale = deviation * static_cast<float>(config.embedding_scale);
  look_one_back({config, parameters, 0}, config, stream_scale);
  match_and_copy({config, parameters, 1}, config, stream_scale);

  // A copied embedding must raise its own token's logit. A tied head does that already.
  if (const Parameter head = parameters.find("head.weight")) {
    const float scale = 2.5F / (deviation * static_cast<float>(config.width));
    std::ranges::transform(table, head.var().value().mutable_floats().begin(),
                           [scale](float x) { return scale * x; });
  }
}

}  // namespace tapeformer

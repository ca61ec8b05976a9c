// Chooses the inputs on which a model is traced, and runs it on them.

#include "train/formats/recording/recording.h"

#include <algorithm>

#include "core/check.h"
#include "core/random.h"
#include "nn/positions.h"
#include "train/formats/recording/merger.h"
#include "train/io/progress.h"

namespace tapeformer {
namespace {

// A short input, the same with one more in each dimension, one of middling size, and long ones.
// Only what happens at those sizes is seen, so the long ones fill the context if that is cheap.
std::vector<Extent> traced_extents(const Transformer& model, bool cache) {
  constexpr int64_t kMostMultiplications = 4'000'000'000, kSmallestCachedContext = 4;
  const ModelConfig& config = model.config();
  const int64_t affordable = std::clamp<int64_t>(kMostMultiplications / model.parameters().count(),
                                                 kFarthestBucketDistance + 4, 1024);
  const bool two_stacks = config.family == Family::kEncoderDecoder;
  const int64_t longest = std::min(config.context, affordable);
  const int64_t source = two_stacks ? std::min(config.source_context(), affordable) : 0;
  if (cache && longest < kSmallestCachedContext)
    refuse("a cache needs a model.context of {} or more", kSmallestCachedContext);

  const int64_t past = cache ? 1 : 0;
  const Extent base = {3, std::clamp<int64_t>(longest - past - 1, 1, 5), past,
                       std::clamp<int64_t>(source - 1, two_stacks ? 1 : 0, 3)};
  const Extent limits = {INT64_MAX, longest, cache ? longest : 0, source};
  std::vector<Extent> extents = {base};
  for (int dimension = 0; dimension < kDimensions; ++dimension) {
    if (base[dimension] < limits[dimension]) ++extents.emplace_back(base)[dimension];
  }
  extents.push_back(
      {2, std::min<int64_t>(13, longest - 2 * past), 2 * past, std::min<int64_t>(10, source)});
  // An encoder-decoder's first pass is unlike the others, as it also reads the source.
  const int64_t least_past = two_stacks ? past : 0;
  extents.push_back({1, longest - least_past, least_past, source});
  if (cache) extents.push_back({1, 2, longest - 2, base[kSourceLength]});
  return extents;
}

// A stand-in for one stack's input. Its values are random, so that what a block reads from them
// outside any op differs between the traces.
class StandIn {
 public:
  enum Padding { kNone, kRight, kBothEnds };

  StandIn(const ModelConfig& config, int64_t batch, int64_t length, int64_t past, Padding padding,
          bool has_types, Random random)
      : random_(random), past_(past) {
    const Shape shape = {batch, length};
    const int64_t total = past + length;
    sequences.ids = drawn(shape, 0, *config.vocab_size);
    // These leave some padding, and are 2 or more where they can be, so that a mask shows its
    // shape.
    const int64_t end = std::max<int64_t>(2, total), least = std::min<int64_t>(2, end - 1);
    if (padding == kRight) sequences.lengths = drawn({batch}, least, end);
    // Some of the padding is among the new tokens, or a Cache would see no need to hide it.
    if (padding == kBothEnds) {
      sequences.lengths = drawn({batch}, past + 1, total);
      sequences.left_padding =
          made({batch}, [&](int64_t row) { return row == 0 ? past + 1 : random_.below(past + 2); });
    }
    if (config.family == Family::kPrefix) sequences.prefix_lengths = drawn({batch}, least, end);
    if (has_types) sequences.types = drawn(shape, 0, 2);
    if (config.span_positions) {
      sequences.positions = drawn(shape, 0, length);
      sequences.span_positions = drawn(shape, 0, length);
    }
    const auto count = [](const Tensor& counts, int64_t row, int64_t otherwise) -> int64_t {
      return counts ? counts.ints()[row] : otherwise;
    };
    positions_ = made(shape, [&](int64_t i) {
      return std::max<int64_t>(0, past + i % length - count(sequences.left_padding, i / length, 0));
    });
    if (padding == kNone) return;
    mask_ = made({batch, total}, [&](int64_t i) {
      return i % total >= count(sequences.left_padding, i / total, 0) &&
             i % total < count(sequences.lengths, i / total, total);
    });
  }

  // Speech has two frames for each position, and no padding.
  void replace_by_audio(int64_t bins) {
    const Tensor features = Tensor::empty({positions_.shape()[0], 2 * positions_.shape()[1], bins});
    for (float& value : features.mutable_floats()) value = static_cast<float>(random_.normal());
    sequences = {.features = features};
    mask_ = {};
  }

  // The tokens that are in the cache.
  Sequences earlier(int64_t vocabulary) {
    return {.ids = drawn(sequences.ids.shape().with(1, past_), 0, vocabulary),
            .left_padding = sequences.left_padding};
  }

  void declare(Tracer& tracer, bool of_source) const {
    for (const auto& [name, tensor] : {std::pair("ids", sequences.ids),
                                       {"features", sequences.features},
                                       {"types", sequences.types},
                                       {"positions", positions_},
                                       {"table_positions", sequences.positions},
                                       {"span_positions", sequences.span_positions},
                                       {"mask", mask_},
                                       {"starts", sequences.left_padding},
                                       {"lengths", sequences.lengths},
                                       {"prefix_lengths", sequences.prefix_lengths}})
      tracer.declare(name, of_source, tensor);
  }

  Sequences sequences;

 private:
  template <typename Value>
  static Tensor made(const Shape& shape, const Value& value) {
    std::vector<int32_t> values(shape.elements());
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<int32_t>(value(i));
    return Tensor::from_ints(shape, values);
  }
  Tensor drawn(const Shape& shape, int64_t first, int64_t end) {
    return made(shape, [&](int64_t) { return first + random_.below(end - first); });
  }

  Random random_;
  int64_t past_;
  Tensor positions_, mask_;
};

TracedPass trace_model(const Transformer& model, const RecordingOptions& options,
                       const Extent& extent, const Random& random) {
  check_for_stop();
  const ModelConfig& config = model.config();
  const auto [batch, length, past, source_length] = extent;
  const bool sees_ends = config.family == Family::kEncoder || config.pooling != Pooling::kNone;
  StandIn tokens(config, batch, length, past,
                 options.padding ? StandIn::kBothEnds
                 : sees_ends     ? StandIn::kRight
                                 : StandIn::kNone,
                 options.token_types, random.fork("tokens"));
  std::optional<StandIn> source;
  if (source_length > 0)
    source.emplace(config, batch, source_length, 0, StandIn::kRight, false, random.fork("source"));
  if (!config.reads_text()) source->replace_by_audio(config.mel_bins);

  const NoTape no_tape;
  KvCache store(past + length);
  KvCache* cache = options.cache ? &store : nullptr;
  ModelInput input{.tokens = tokens.sequences, .source = source ? source->sequences : Sequences()};
  ModelInput prefill{.tokens = tokens.earlier(*config.vocab_size), .source = input.source};
  if (past > 0 && !source) model.hidden(prefill, cache);

  Tracer tracer(model.parameters(), extent);
  if (options.marks_blocks) input.hooks = prefill.hooks = &tracer.block_marks();
  tokens.declare(tracer, false);
  if (source) {
    source->declare(tracer, true);
    tracer.watch_for_decoder((past > 0 ? prefill : input).tokens.ids);
  }
  // Only the first pass runs the encoder, so that one is traced too.
  if (past > 0 && source) {
    model.hidden(prefill, cache);
    tracer.end_prefill();
  }
  return tracer.finish(options.ends_before_head ? model.hidden(input, cache) : model(input, cache));
}

}  // namespace

RecordedPass record_model(const Transformer& model, const RecordingOptions& options) {
  const Precision exact(DType::kF32);
  std::vector<TracedPass> traces;
  for (const Extent& extent : traced_extents(model, options.cache))
    traces.push_back(trace_model(model, options, extent, Random(traces.size())));
  return Merger(traces).merge();
}

}  // namespace tapeformer

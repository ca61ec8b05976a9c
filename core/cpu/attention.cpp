// Attention, a tile of queries at a time. A tile's scores are held transposed, [keys, queries], so
// each query has a vector lane to itself, and softmax and masks need no work across lanes. Only the
// keys that the tile sees are visited. Backward computes the probabilities again from the saved
// log-sum-exp, so memory grows with the length and not with its square.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "core/cpu/attention_int16-inl.h"
#include "core/cpu/attention_one_query-inl.h"
#include "core/cpu/attention_softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

// Every `count`-th tile of queries, from `index` on. Under a causal mask that is an even share.
struct Share {
  int64_t index, count;
};

// A tensor's rows, as the kernel steps through them.
struct Rows {
  Rows() = default;
  Rows(const Cursor& start, int64_t stride) : start(start), stride(stride) {}
  explicit Rows(const Tensor& tensor) : Rows(tensor, tensor.columns()) {}
  Cursor at(int64_t row, int64_t column) const { return start + (row * stride + column); }

  Cursor start;
  int64_t stride = 0;
};

// Works through the query heads that share one key/value head of one sequence. Everything that it
// reads is first packed into its own scratch memory.
template <typename Layout>
class HeadWorker {
 public:
  static constexpr bool kPairs = Layout::kPairs, kRounds = Layout::kRounds;
  static constexpr bool kJoinsTiles =
      !std::is_same_v<typename Layout::GroupProduct, std::monostate>;

  // Without gradients, it is for the forward pass.
  HeadWorker(const kernel::Attention& call, const kernel::AttentionGradients* gradients)
      : call_(call),
        gradients_(gradients),
        heads_(call.options.heads),
        mask_(call.options.mask),
        layout_(heads_.size),
        queries_(call.queries.shape()[1]),
        all_keys_(call.keys_values.shape()[1]),
        keys_(mask_.causal ? std::min(all_keys_, mask_.first_query + queries_) : all_keys_),
        packed_keys_(round_up(keys_ + 1, 2)),
        distances_(call.relative_bias ? call.relative_bias.rows() : 0),
        query_rows_(call.queries),
        key_rows_(call.keys_values),
        output_rows_(call.output),
        log_sums_(address_of(call.log_sums)) {
    if (gradients == nullptr) return;
    doutput_rows_ = Rows(gradients->output);
    dquery_rows_ = {gradients->queries, query_rows_.stride};
    dkey_rows_ = {gradients->keys_values, key_rows_.stride};
  }

  // Lays the buffers out from `scratch`, if given, and returns how many floats they take.
  int64_t use_scratch(float* scratch) {
    const bool backward = gradients_ != nullptr;
    int64_t used = 0;
    const auto take = [&](int64_t floats) HWY_ATTR {
      float* buffer = scratch != nullptr ? scratch + used : nullptr;
      used += round_up(floats, 16) + 16;  // the gap keeps equal buffers out of each other's sets
      return buffer;
    };
    const auto take_operand = [&](int64_t rows, int64_t stacked) HWY_ATTR {
      float* words = take(layout_.floats_of_rows(rows));
      return Packed{words, stacked > 0 ? take(stacked) : words};
    };
    for (Packed* operand : {&k_, &v_})
      *operand = take_operand(packed_keys_, layout_.floats_stacked(packed_keys_));
    for (float** rows : {&dk_, &dv_}) *rows = take(backward ? packed_keys_ * layout_.padded : 0);
    const int64_t scored_keys = round_up(packed_keys_, 4);
    const int64_t block = std::min(kKeyBlock, scored_keys) * kTile;
    scores_ = take(backward ? block : scored_keys * kTile);
    dscores_ = take(block);
    dscores_across_ = kPairs ? take(block / 2) : dscores_;
    for (float** row : {&bias_, &dbias_})
      *row = take(distances_ + 2 * kTile) + (scratch != nullptr ? kLanes : 0);
    for (int64_t i = 0; i < (backward ? tile_group() : 1); ++i) {
      Tile& tile = tiles_[i];
      for (Packed* operand : {&tile.q, &tile.dout})
        *operand = take_operand(kTile, layout_.floats_of_stacked_tile());
      for (float** buffer : {&tile.q_lanes, &tile.dout_lanes})
        *buffer = take(layout_.floats_of_rows(kTile));
      tile.result = take(kTile * layout_.padded);
    }
    if constexpr (kJoinsTiles) {
      for (auto* product : {&for_dk_, &for_dv_})
        if (backward && tile_group() > 1) product->use_scratch(heads_.size, take);
    }
    return used;
  }

  void forward(int64_t task, Share share, const kernel::AttentionDetail& detail) {
    start_task(task);
    for (int64_t member = 0; member < heads_.queries / heads_.keys; ++member) {
      start_head(member);
      for (int64_t first = share.index * kTile; first < queries_; first += share.count * kTile) {
        start_tile(first);
        forward_tile(detail);
      }
    }
  }

  void backward(int64_t task, Share share) {
    start_task(task);
    std::fill_n(dk_, packed_keys_ * layout_.padded, 0.0F);
    std::fill_n(dv_, packed_keys_ * layout_.padded, 0.0F);
    for (int64_t member = 0; member < heads_.queries / heads_.keys; ++member) {
      start_head(member);
      if (distances_ > 0) std::fill_n(dbias_ - 1, distances_ + kTile + 1, 0.0F);
      for (int64_t first = share.index * kTile; first < queries_;) {
        int64_t tiles = 0;
        for (; tiles < tile_group() && first < queries_; first += share.count * kTile) {
          current_ = tiles++;
          start_tile(first);
          start_backward();
        }
        backward_tiles(tiles);
      }
      for (int64_t i = 0; i < distances_; ++i) {
        address_of(
            gradients_->relative_bias)[(sequence_ * distances_ + i) * heads_.queries + head_] =
            dbias_[i];
      }
    }
    if (share.count == 1) write_key_gradients();
  }

  // Where workers shared a task, each has part of these sums. The next one's scratch is `stride`
  // on.
  void gather_key_gradients(int64_t task, int64_t workers, int64_t stride) {
    sequence_ = task / heads_.keys;
    key_head_ = task % heads_.keys;
    for (int64_t other = 1; other < workers; ++other) {
      for (float* sums : {dk_, dv_}) {
        for_chunks(keys_ * layout_.padded,
                   [&](auto at) HWY_ATTR { at.add(at.load(sums + other * stride), sums); });
      }
    }
    write_key_gradients();
  }

 private:
  struct Tile {
    int64_t first = 0, count = 0;        // its queries
    int32_t begins[kTile], ends[kTile];  // the keys that each sees
    float log_sums[kTile], dots[kTile];  // for backward
    Packed q, dout;
    float *q_lanes = nullptr, *dout_lanes = nullptr;  // [size, tile]
    float* result = nullptr;                          // [tile, padded]
  };

  Tile& tile() { return tiles_[current_]; }
  const Tile& tile() const { return tiles_[current_]; }

  // A long sequence's keys and their gradients outgrow the cache, so tiles go over them together.
  // That needs tiles that all start at key 0. With a bias, it would change the order of the sums.
  int64_t tile_group() const {
    const bool from_key_0 = mask_.window == 0 && !mask_.key_starts;
    return keys_ > 2 * kKeyBlock && from_key_0 && distances_ == 0 ? kTileGroup : 1;
  }

  void write_key_gradients() const {
    constexpr float kOne = 1;
    const Cursor dkeys = first_key_in(dkey_rows_);
    layout_.template unpack<0>(dk_, keys_, dkeys, dkey_rows_.stride, &call_.options.scale);
    layout_.template unpack<0>(dv_, keys_, dkeys + heads_.key_width(), dkey_rows_.stride, &kOne);
  }

  // This key head's first row in a tensor shaped like keys_values.
  Cursor first_key_in(const Rows& rows) const {
    return rows.at(sequence_ * all_keys_,
                   rows.stride - 2 * heads_.key_width() + key_head_ * heads_.size);
  }

  // This tile's first row in a tensor with a row for each query.
  Cursor first_query_in(const Rows& rows) const {
    return rows.at(sequence_ * queries_ + tile().first, head_ * heads_.size);
  }

  // This tile's place in a [batch, heads, queries] tensor.
  int64_t statistic_index() const {
    return (sequence_ * heads_.queries + head_) * queries_ + tile().first;
  }

  void pack_tile(const Rows& from, const Packed& to, float* lanes) const {
    WorkCount::add({.bytes = from.start.bytes(2 * tile().count * heads_.size)});
    layout_.pack_tile(first_query_in(from), from.stride, tile().count, to, lanes,
                      gradients_ != nullptr ? kOverBoth : kOverColumns);
  }

  void start_task(int64_t task) {
    sequence_ = task / heads_.keys;
    key_head_ = task % heads_.keys;
    const bool backward = gradients_ != nullptr;
    const Cursor keys = first_key_in(key_rows_);
    WorkCount::add({.bytes = keys.bytes((backward ? 4 : 2) * keys_ * heads_.size)});
    layout_.pack(keys, key_rows_.stride, keys_, packed_keys_, k_,
                 backward ? kOverBoth : kOverColumns);
    layout_.pack(keys + heads_.key_width(), key_rows_.stride, keys_, packed_keys_, v_,
                 backward ? kOverColumns : kOverRows);
  }

  void start_head(int64_t member) {
    head_ = key_head_ * (heads_.queries / heads_.keys) + member;
    for (int64_t i = 0; i < distances_; ++i) {
      bias_[i] = address_of(call_.relative_bias)[i * heads_.queries + head_];
    }
    std::fill_n(bias_ + distances_, kTile, bias_[-1] = 0);
  }

  // Works out the run of keys that each query of the tile sees.
  void start_tile(int64_t first) {
    tile().first = first;
    tile().count = std::min(kTile, queries_ - first);
    const auto for_sequence = [&](const Tensor& lengths, int64_t otherwise) HWY_ATTR -> int64_t {
      return lengths ? address_of<int32_t>(lengths)[sequence_] : otherwise;
    };
    const auto all = [](int64_t value) HWY_ATTR {  // 2^30 is as good as any larger number
      return hn::Set(Ints(), static_cast<int32_t>(std::min<int64_t>(value, 1 << 30)));
    };
    const auto length = all(std::clamp<int64_t>(for_sequence(mask_.key_lengths, keys_), 0, keys_));
    const auto prefix = all(for_sequence(mask_.prefix_lengths, 0));
    const auto start = all(std::max<int64_t>(0, for_sequence(mask_.key_starts, 0)));
    for (const int64_t lane : {int64_t{0}, kLanes}) {
      const auto position = all(mask_.first_query + first) +
                            hn::Min(hn::Iota(Ints(), 0) + all(lane), all(tile().count - 1));
      auto begin = start;
      auto end = mask_.causal ? hn::Min(length, hn::Max(position + all(1), prefix)) : length;
      if (mask_.window > 0) {
        end = hn::Min(end, position + all(mask_.window));
        begin = hn::Max(start, position - all(mask_.window - 1));
      }
      hn::StoreU(hn::Min(begin, end), Ints(), tile().begins + lane);
      hn::StoreU(end, Ints(), tile().ends + lane);
    }
    pack_tile(query_rows_, tile().q, tile().q_lanes);
    prefetch_next_sequence(output_rows_);
    if (gradients_ != nullptr) prefetch_next_sequence(query_rows_);
  }

  // A head is a narrow column of its tensor, which the processor does not fetch ahead. So where a
  // sequence fits in the cache, each tile of each head fetches its share of the next one.
  void prefetch_next_sequence(const Rows& rows) const {
    constexpr int64_t kCachedElements = 64 << 10;
    if (queries_ * rows.stride > kCachedElements) return;
    const int64_t share = tile().count * rows.stride / heads_.queries;
    rows.at((sequence_ + 1) * queries_ + tile().first, head_ * share).prefetch(share);
  }

  // Both ends of the runs rise with the query, so the first and last lanes bound them. A key that
  // only completes a word or a bundle is masked like any other.
  int64_t first_key() const { return tile().begins[0] & (kRounds ? -2 : -1); }
  int64_t end_key() const {
    return first_key() + round_up(tile().ends[kTile - 1] - first_key(), 2);
  }

  // Where the lanes of `key` start in the table of biases by distance.
  int64_t distance_index(int64_t key) const {
    return distances_ / 2 + mask_.first_query + tile().first - key;
  }

  // The scores of `count` keys from `first`, with their bias and cap, and -infinity where masked.
  void score(int64_t first, int64_t count, float* scores) const {
    layout_.keys_by_lanes(k_, first, count, tile().q_lanes, scores, call_.options.scale);
    const int64_t end = first + count;
    for (int64_t key = first; key < end && distances_ > 0; ++key) {
      for_chunks(kTile, [&](auto at) HWY_ATTR {
        at.add(at.load(bias_ + distance_index(key)), scores + (key - first) * kTile);
      });
    }
    if (call_.options.cap > 0) cap_scores(scores, count, call_.options.cap);
    // All queries see the keys in between.
    const int64_t common = std::clamp<int64_t>(tile().begins[kTile - 1], first, end);
    const int64_t after = std::clamp<int64_t>(tile().ends[0], common, end);
    mask_scores(scores, first, common, tile().begins, tile().ends);
    mask_scores(scores + (after - first) * kTile, after, end, tile().begins, tile().ends);
  }

  void forward_tile(const kernel::AttentionDetail& detail) {
    const int64_t keys = end_key() - first_key();
    if (detail.entropies) describe_tile(detail);
    WorkCount::add({2 * keys * kTile * heads_.size});
    score(first_key(), keys, scores_);
    const TileScales scales = weigh_scores<kPairs, kRounds>(scores_, keys);
    if (detail.largest_scores)
      std::copy_n(scales.largest, tile().count,
                  address_of(detail.largest_scores) + statistic_index());
    if (keys == 0) std::fill_n(tile().result, kTile * layout_.padded, 0.0F);
    for (int64_t done = 0; done < keys; done += kKeyBlock) {
      layout_.mix_keys(scores_ + done * kTile / (kPairs ? 2 : 1), v_, first_key() + done,
                       std::min(kKeyBlock, keys - done), tile().count, tile().result, done > 0);
    }
    float* const log_sums = log_sums_ + statistic_index();
    float reciprocals[kTile];
    for_chunks(tile().count, [&](auto at) HWY_ATTR {
      const Vec total = hn::LoadU(Floats(), scales.totals + at.index);
      hn::StoreU(splat(1) / total, Floats(), reciprocals + at.index);
      if (kRounds) at.store(at.load(scales.largest) + hn::Log(Floats(), total), log_sums);
    });
    // The C library's logarithm is slower, and a little more exact.
    for (int64_t query = 0; !kRounds && query < tile().count; ++query)
      log_sums[query] = scales.largest[query] + std::log(scales.totals[query]);
    layout_.template unpack<1>(tile().result, tile().count, first_query_in(output_rows_),
                               output_rows_.stride, reciprocals);
  }

  void describe_tile(const kernel::AttentionDetail& detail) const {
    score(first_key(), end_key() - first_key(), scores_);
    const TileScales scales = weigh_scores<false, false>(scores_, end_key() - first_key());
    for (int64_t query = 0; query < tile().count; ++query) {
      const int64_t index = statistic_index() + query;
      float entropy = 0;
      for (int64_t key = tile().begins[query]; key < tile().ends[query]; ++key) {
        const float weight = scores_[(key - first_key()) * kTile + query] / scales.totals[query];
        if (weight != 0) entropy -= weight * std::log(weight);
        if (detail.probabilities)
          address_of(detail.probabilities)[index * all_keys_ + key] = weight;
      }
      address_of(detail.entropies)[index] = entropy;
    }
  }

  void start_backward() {
    pack_tile(doutput_rows_, tile().dout, tile().dout_lanes);
    for (int64_t top = 0; top < kTile; top += kLanes) {
      const int64_t count = std::clamp<int64_t>(tile().count - top, 0, kLanes);
      const Chunk<false> queries{top, count};
      // Absent queries get probabilities of 0.
      hn::StoreU(queries.valid(queries.load(log_sums_ + statistic_index()), kInfinity), Floats(),
                 tile().log_sums + top);
      hn::StoreU(dots_of(first_query_in(output_rows_) + top * output_rows_.stride,
                         first_query_in(doutput_rows_) + top * output_rows_.stride, count),
                 Floats(), tile().dots + top);
    }
    if (first_key() == end_key()) std::fill_n(tile().result, kTile * layout_.padded, 0.0F);
  }

  // <dO, O> of up to kLanes queries.
  HWY_NOINLINE Vec dots_of(const Cursor outputs, const Cursor doutputs, int64_t count) const {
    const int64_t stride = output_rows_.stride;
    Square products;
    for_cells(count, heads_.size, [&](int64_t row, auto at) TAPEFORMER_INLINED {
      products.rows[row] = hn::MulAdd(at.load(outputs + row * stride),
                                      at.load(doutputs + row * stride), products.rows[row]);
    });
    return products.sums();
  }

  void backward_tiles(int64_t tiles) {
    const int64_t end = end_key();  // the last tile's, which is the furthest
    for (int64_t key = first_key(); key < end; key += kKeyBlock) {
      for (current_ = 0; current_ < tiles; ++current_) {
        if (key < end_key()) backward_block(key);
        add_key_gradients(key, std::min(kKeyBlock, end - key), tiles);
      }
    }
    for (current_ = 0; current_ < tiles; ++current_) {
      layout_.template unpack<0>(tile().result, tile().count, first_query_in(dquery_rows_),
                                 dquery_rows_.stride, &call_.options.scale);
    }
  }

  // With P the probabilities:  dV = P' dO,  dS = P (dO V' - <dO, O>),  dQ = dS K,  dK = dS' Q.
  void backward_block(int64_t key) {
    const int64_t count = std::min(kKeyBlock, end_key() - key);
    WorkCount::add({5 * count * kTile * heads_.size});
    score(key, count, scores_);
    layout_.keys_by_lanes(v_, key, count, tile().dout_lanes, dscores_);
    differentiate_scores<kPairs, kRounds>({scores_, dscores_, dscores_across_}, count,
                                          tile().log_sums, tile().dots, call_.options.cap);
    Cursor dscores(dscores_, false);
    dscores.bf16 = kPairs;
    for_chunks(distances_ > 0 ? kTile : 0, [&](auto at) HWY_ATTR {
      for (int64_t i = 0; i < count; ++i)
        at.add(at.load(dscores + i * kTile), dbias_ + distance_index(key + i));
    });
    layout_.mix_keys(dscores_across_, k_, key, count, tile().count, tile().result,
                     key > first_key());
  }

  // dV and dK of a block of `keys`, from the P and dS that this tile has just left.
  void add_key_gradients(int64_t key, int64_t keys, int64_t tiles) {
    const int64_t seen = std::clamp<int64_t>(end_key() - key, 0, keys);
    const auto add = [&]([[maybe_unused]] auto& product, const float* weights, const Packed& rows,
                         float* sums) HWY_ATTR {
      sums += key * layout_.padded;
      if constexpr (kJoinsTiles) {
        if (tile_group() > 1) {
          const bool last = current_ + 1 == tiles;
          if (key == 0) product.set_rows(current_, rows.stacked);
          if (key == 0 && last) product.round_rows(tiles);
          product.set_weights(current_, weights, seen, keys);
          if (last) product.add_to(sums, keys);
          return;
        }
      }
      layout_.mix_queries(weights, rows, seen, tile().count, sums);
    };
    add(for_dv_, scores_, tile().dout, dv_);
    add(for_dk_, dscores_, tile().q, dk_);
  }

  const kernel::Attention& call_;
  const kernel::AttentionGradients* gradients_;
  const Heads heads_;
  const AttentionMask& mask_;
  const Layout layout_;
  const int64_t queries_, all_keys_, keys_, packed_keys_, distances_;
  Rows query_rows_, key_rows_, output_rows_, dquery_rows_, dkey_rows_, doutput_rows_;
  float* log_sums_;

  int64_t sequence_ = 0, key_head_ = 0, head_ = 0;
  Tile tiles_[kTileGroup];
  int64_t current_ = 0;

  Packed k_, v_;
  typename Layout::GroupProduct for_dk_, for_dv_;
  float *dk_ = nullptr, *dv_ = nullptr;                                       // [keys, padded]
  float *scores_ = nullptr, *dscores_ = nullptr, *dscores_across_ = nullptr;  // [keys, tile]
  float *bias_ = nullptr, *dbias_ = nullptr;                                  // [distances]
};

// A task is one key/value head of one sequence. With more threads than tasks, as for a single long
// sequence, several workers share each.
template <typename Layout>
void run_workers(const kernel::Attention& call, const kernel::AttentionDetail& detail,
                 const kernel::AttentionGradients* gradients) {
  const int64_t queries = call.queries.shape()[1];
  const int64_t tasks = call.queries.shape()[0] * call.options.heads.keys;
  const int64_t cost = call.keys_values.shape()[1] * (queries + call.options.heads.size);
  const int64_t most = gradients != nullptr && call.relative_bias ? 1 : queries / (4 * kTile);
  const int64_t shares =
      std::max<int64_t>(1, std::min(most, thread_count() / std::max<int64_t>(1, tasks)));
  HeadWorker<Layout> model(call, gradients);
  const int64_t floats = model.use_scratch(nullptr);
  const int threads = threads_for(tasks * shares, cost);
  const Tensor scratch = Tensor::empty({shares > 1 ? tasks * shares : threads, floats});
  float* const memory = address_of(scratch);
  Pieces pieces(tasks * shares, threads);
  on_threads(threads, [&](int thread) HWY_ATTR {
    HeadWorker worker = model;
    worker.use_scratch(memory + thread * floats);
    pieces.take(thread, [&](int64_t i) HWY_ATTR {
      if (shares > 1) worker.use_scratch(memory + i * floats);
      const Share share{i % shares, shares};
      gradients != nullptr ? worker.backward(i / shares, share)
                           : worker.forward(i / shares, share, detail);
    });
  });
  if (gradients == nullptr || shares == 1) return;
  parallel_for(tasks, cost, [&](Range range) HWY_ATTR {
    HeadWorker worker = model;
    for (int64_t task = range.begin; task < range.end; ++task) {
      worker.use_scratch(memory + task * shares * floats);
      worker.gather_key_gradients(task, shares, floats);
    }
  });
}

#if HWY_TARGET == HWY_AVX2
// Narrow heads and short sequences do not repay their rounding.
bool repays_int16(const kernel::Attention& call) {
  constexpr int64_t kLeastSize = 32, kLeastLength = 64;
  const int64_t size = call.options.heads.size;
  return call.int16 && call.queries.dtype() == DType::kF32 &&
         call.keys_values.dtype() == DType::kF32 && size >= kLeastSize &&
         Int16HeadLayout::suits(size) &&
         std::min(call.queries.shape()[1], call.keys_values.shape()[1]) >= kLeastLength;
}
#endif

auto* runner_for(const kernel::Attention& call) {
  const bool pairs = goes_in_pairs(call.queries) && goes_in_pairs(call.keys_values) &&
                     call.options.heads.size % 2 == 0;
  if (pairs) return run_workers<HeadLayout<kKnowsPairs>>;
#if HWY_TARGET == HWY_AVX2
  if (repays_int16(call)) return run_workers<Int16HeadLayout>;
#endif
  return run_workers<HeadLayout<false>>;
}

void forward(const kernel::Attention& call, const kernel::AttentionDetail& detail) {
  if (has_one_plain_query(call, detail)) return attend_with_one_query(call);
  runner_for(call)(call, detail, nullptr);
}

void backward(const kernel::Attention& call, const kernel::AttentionGradients& gradients) {
  runner_for(call)(call, {}, &gradients);
}

void install_attention(Kernels& table) {
  table.attention = forward;
  table.attention_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_attention)

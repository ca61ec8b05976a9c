// Attention, a tile of queries at a time. A tile's scores are held transposed, [keys, queries], so
// each query has a vector lane to itself, and softmax and masks need no work across lanes. Only the
// keys that the tile sees are visited. Backward computes the probabilities again from the saved
// log-sum-exp, so memory grows with the length and not with its square.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "core/cpu/attention_operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tapeformer::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kKeyBlock = 96;  // keys whose rows stay in L1 cache from product to product

constexpr int64_t kTileGroup = 4;  // tiles that visit a block of keys in turn, going backward

// Every `count`-th tile of queries, from `index` on. Under a causal mask that is an even share.
struct Share {
  int64_t index, count;
};

// Works through the query heads that share one key/value head of one sequence. Everything that it
// reads is first packed into rows of `padded_` words in its own scratch memory.
class HeadWorker : HeadOperands {
 public:
  explicit HeadWorker(const kernel::Attention& call)
      : HeadOperands(call.options.heads.size,
                     goes_in_pairs(call.queries) && goes_in_pairs(call.keys_values)),
        call_(call),
        heads_(call.options.heads),
        mask_(call.options.mask),
        queries_(call.queries.shape()[1]),
        all_keys_(call.keys_values.shape()[1]),
        keys_(mask_.causal ? std::min(all_keys_, mask_.first_query + queries_) : all_keys_),
        distances_(call.relative_bias ? call.relative_bias.rows() : 0) {}

  // Lays the buffers out from `scratch`, if given, and returns how many floats they take.
  int64_t use_scratch(float* scratch, bool backward) {
    int64_t used = 0;
    const auto take = [&](int64_t floats) HWY_ATTR {
      float* buffer = scratch != nullptr ? scratch + used : nullptr;
      used += round_up(floats, 16) + 16;  // the gap keeps equal buffers out of each other's sets
      return buffer;
    };
    const int64_t keys = round_up(keys_, per_word_);
    const auto take_operand = [&](int64_t rows) HWY_ATTR {
      float* words = take(rows * row_words_);
      return Packed{words, pairs_ ? take(rows / 2 * padded_) : words};
    };
    for (Packed* operand : {&k_, &v_}) *operand = take_operand(keys);
    for (float** rows : {&dk_, &dv_}) *rows = take(backward ? keys * padded_ : 0);
    scores_ = take((backward ? kKeyBlock : keys) * kTile);
    for (float** block : {&dscores_, &dscores_across_}) *block = take(kKeyBlock * kTile);
    for (float** row : {&bias_, &dbias_})
      *row = take(distances_ + 2 * kTile) + (scratch != nullptr ? kLanes : 0);
    for (int64_t i = 0; i < (backward ? tile_group() : 1); ++i) {
      Tile& tile = tiles_[i];
      for (Packed* operand : {&tile.q, &tile.dout}) *operand = take_operand(kTile);
      for (float** buffer : {&tile.q_lanes, &tile.dout_lanes, &tile.result})
        *buffer = take(kTile * padded_);
    }
    backward_ = backward;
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

  void backward(int64_t task, Share share, const kernel::AttentionGradients& gradients) {
    start_task(task);
    std::fill_n(dk_, round_up(keys_, per_word_) * padded_, 0.0F);
    std::fill_n(dv_, round_up(keys_, per_word_) * padded_, 0.0F);
    for (int64_t member = 0; member < heads_.queries / heads_.keys; ++member) {
      start_head(member);
      if (distances_ > 0) std::fill_n(dbias_ - 1, distances_ + kTile + 1, 0.0F);
      for (int64_t first = share.index * kTile; first < queries_;) {
        int64_t tiles = 0;
        for (; tiles < tile_group() && first < queries_; first += share.count * kTile) {
          current_ = tiles++;
          start_tile(first);
          start_backward(gradients);
        }
        backward_tiles(tiles, gradients);
      }
      for (int64_t i = 0; i < distances_; ++i) {
        address_of(gradients.relative_bias)[(sequence_ * distances_ + i) * heads_.queries + head_] =
            dbias_[i];
      }
    }
    if (share.count == 1) write_key_gradients(gradients);
  }

  // Where workers shared a task, each has part of these sums. The next one's scratch is `stride`
  // on.
  void gather_key_gradients(int64_t task, int64_t workers, int64_t stride,
                            const kernel::AttentionGradients& gradients) {
    sequence_ = task / heads_.keys;
    key_head_ = task % heads_.keys;
    for (int64_t other = 1; other < workers; ++other) {
      for (float* sums : {dk_, dv_}) {
        for_chunks(keys_ * padded_,
                   [&](auto at) HWY_ATTR { at.add(at.load(sums + other * stride), sums); });
      }
    }
    write_key_gradients(gradients);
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
  // With a window or a bias, that would change the order of the sums.
  int64_t tile_group() const {
    return keys_ > 2 * kKeyBlock && mask_.window == 0 && distances_ == 0 ? kTileGroup : 1;
  }

  void write_key_gradients(const kernel::AttentionGradients& gradients) const {
    const Cursor dkeys = key_rows(gradients.keys_values);
    unpack(dk_, keys_, dkeys, call_.keys_values.columns(), call_.options.scale);
    unpack(dv_, keys_, dkeys + heads_.key_width(), call_.keys_values.columns(), 1);
  }

  // This key head's first row in a tensor shaped like keys_values.
  Cursor key_rows(const Cursor& tensor) const {
    const int64_t width = call_.keys_values.columns();
    return tensor +
           ((sequence_ * all_keys_ + 1) * width - 2 * heads_.key_width() + key_head_ * heads_.size);
  }

  // This tile's first row in a tensor of `width` columns with a row for each query.
  Cursor query_rows(const Cursor& tensor, int64_t width) const {
    return tensor + ((sequence_ * queries_ + tile().first) * width + head_ * heads_.size);
  }

  // This tile's place in a [batch, heads, queries] tensor.
  int64_t statistic_index() const {
    return (sequence_ * heads_.queries + head_) * queries_ + tile().first;
  }

  void pack(const Cursor& from, int64_t stride, int64_t rows, int64_t all_rows,
            const Packed& to) const {
    pack_rows(from, stride, rows, all_rows, to.rows);
    if (pairs_ && backward_) pack_stacked(from, stride, rows, all_rows, to.stacked);
  }

  // Packs the tile's rows, and writes them again transposed, with zeros for absent queries.
  void pack_tile(const Tensor& from, const Packed& to, float* lanes) const {
    pack(query_rows(from, from.columns()), from.columns(), tile().count, kTile, to);
    transpose(to.rows, row_words_, kTile, heads_.size / per_word_, lanes, kTile);
  }

  void start_task(int64_t task) {
    sequence_ = task / heads_.keys;
    key_head_ = task % heads_.keys;
    const Cursor keys = key_rows(call_.keys_values);
    const Cursor values = keys + heads_.key_width();
    const int64_t stride = call_.keys_values.columns();
    const int64_t all_rows = round_up(keys_, per_word_);
    pack(keys, stride, keys_, all_rows, k_);
    if (backward_) return pack_rows(values, stride, keys_, all_rows, v_.rows);
    pack_stacked(values, stride, keys_, all_rows, v_.stacked);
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
    const int64_t length = std::clamp<int64_t>(for_sequence(mask_.key_lengths, keys_), 0, keys_);
    const int64_t prefix = for_sequence(mask_.prefix_lengths, 0);
    for (int64_t lane = 0; lane < kTile; ++lane) {
      const int64_t position = mask_.first_query + first + std::min(lane, tile().count - 1);
      int64_t begin = 0;
      int64_t end = mask_.causal ? std::min(length, std::max(position + 1, prefix)) : length;
      if (mask_.window > 0) {
        end = std::min(end, position + mask_.window);
        begin = std::clamp<int64_t>(position - mask_.window + 1, 0, end);
      }
      tile().begins[lane] = static_cast<int32_t>(begin);
      tile().ends[lane] = static_cast<int32_t>(end);
    }
    pack_tile(call_.queries, tile().q, tile().q_lanes);
  }

  // Both ends of the runs rise with the query, so the first and last lanes bound them. A key that
  // only completes a word is masked like any other.
  int64_t first_key() const { return tile().begins[0] & -per_word_; }
  int64_t end_key() const { return (tile().ends[kTile - 1] + per_word_ - 1) & -per_word_; }

  // Where the lanes of `key` start in the table of biases by distance.
  int64_t distance_index(int64_t key) const {
    return distances_ / 2 + mask_.first_query + tile().first - key;
  }

  // The scores of `count` keys from `first`, with their bias, and -infinity where they are masked.
  void score(int64_t first, int64_t count, float* scores) const {
    keys_by_lanes(k_, first, count, tile().q_lanes, scores, call_.options.scale);
    const hn::RebindToSigned<Floats> integers;
    for (int64_t key = first; key < first + count; ++key, scores += kTile) {
      const bool seen_by_all = key >= tile().begins[kTile - 1] && key < tile().ends[0];
      if (seen_by_all && distances_ == 0) continue;
      const auto index = hn::Set(integers, static_cast<int32_t>(key));
      for_chunks(kTile, [&](auto at) HWY_ATTR {
        Vec value = at.load(scores);
        if (distances_ > 0) value = value + at.load(bias_ + distance_index(key));
        const auto seen = hn::AndNot(index < hn::LoadU(integers, tile().begins + at.index),
                                     index < hn::LoadU(integers, tile().ends + at.index));
        at.store(hn::IfThenElse(hn::RebindMask(Floats(), seen), value, splat(-kInfinity)), scores);
      });
    }
  }

  void forward_tile(const kernel::AttentionDetail& detail) {
    const int64_t keys = end_key() - first_key();
    float* const scores = scores_;
    score(first_key(), keys, scores);
    // A query that sees no key keeps the lowest finite score, so its weights are 0 and not NaN.
    Vec low = splat(std::numeric_limits<float>::lowest());
    Vec high = low;
    for (const float* row = scores; row < scores + keys * kTile; row += kTile) {
      low = hn::Max(low, hn::LoadU(Floats(), row));
      high = hn::Max(high, hn::LoadU(Floats(), row + kLanes));
    }
    float largest[kTile];
    float totals[kTile];
    hn::StoreU(low, Floats(), largest);
    hn::StoreU(high, Floats(), largest + kLanes);
    for_chunks(round_up(tile().count, kLanes), [&](auto at) HWY_ATTR {
      const Vec shift = at.load(largest);
      Vec total = splat(0);
      for (float* row = scores; row < scores + keys * kTile; row += kTile) {
        const Vec weight = exponential(at.load(row) - shift);
        at.store(weight, row);
        total = total + weight;
      }
      at.store(hn::IfThenElse(total == splat(0), splat(1), total), totals);
    });
    if (detail.entropies) describe_tile(detail, largest, totals);
    if (pairs_) pair_keys(scores, keys, scores);
    if (keys == 0) std::fill_n(tile().result, kTile * padded_, 0.0F);
    for (int64_t done = 0; done < keys; done += kKeyBlock) {
      mix_keys(scores + done / per_word_ * kTile, v_, first_key() + done,
               std::min(kKeyBlock, keys - done), tile().count, {tile().result, done > 0});
    }
    const int64_t width = heads_.query_width();
    const Cursor out = query_rows(call_.output, width);
    float* log_sums = address_of(call_.log_sums) + statistic_index();
    for (int64_t query = 0; query < tile().count; ++query) {
      unpack(tile().result + query * padded_, 1, out + query * width, width, 1 / totals[query]);
      log_sums[query] = largest[query] + std::log(totals[query]);
    }
  }

  void describe_tile(const kernel::AttentionDetail& detail, const float* largest,
                     const float* totals) const {
    for (int64_t query = 0; query < tile().count; ++query) {
      const int64_t index = statistic_index() + query;
      float entropy = 0;
      for (int64_t key = tile().begins[query]; key < tile().ends[query]; ++key) {
        const float weight = scores_[(key - first_key()) * kTile + query] / totals[query];
        if (weight != 0) entropy -= weight * std::log(weight);
        if (detail.probabilities)
          address_of(detail.probabilities)[index * all_keys_ + key] = weight;
      }
      address_of(detail.entropies)[index] = entropy;
      address_of(detail.largest_scores)[index] = largest[query];
    }
  }

  void start_backward(const kernel::AttentionGradients& gradients) {
    pack_tile(gradients.output, tile().dout, tile().dout_lanes);
    float* const log_sums = tile().log_sums;
    float* const dots = tile().dots;
    std::fill_n(dots, kTile, 0.0F);
    std::fill_n(log_sums, kTile, kInfinity);  // absent queries get probabilities of 0
    std::copy_n(address_of(call_.log_sums) + statistic_index(), tile().count, log_sums);
    const Cursor outputs = query_rows(call_.output, heads_.query_width());
    const Cursor doutputs = query_rows(gradients.output, heads_.query_width());
    for (int64_t query = 0; query < tile().count; ++query) {
      const Cursor output = outputs + query * heads_.query_width();
      const Cursor doutput = doutputs + query * heads_.query_width();
      Vec dot = splat(0);
      for_chunks(heads_.size, [&](auto at) HWY_ATTR {
        dot = hn::MulAdd(at.load(output), at.load(doutput), dot);
      });
      dots[query] = sum_of(dot);
    }
    if (first_key() == end_key()) std::fill_n(tile().result, kTile * padded_, 0.0F);
  }

  void backward_tiles(int64_t tiles, const kernel::AttentionGradients& gradients) {
    const int64_t end = end_key();  // the last tile's, which is the furthest
    for (int64_t key = first_key(); key < end; key += kKeyBlock) {
      for (current_ = 0; current_ < tiles; ++current_) {
        if (key < end_key()) backward_block(key);
      }
    }
    const int64_t width = call_.queries.columns();
    for (current_ = 0; current_ < tiles; ++current_) {
      unpack(tile().result, tile().count, query_rows(gradients.queries, width), width,
             call_.options.scale);
    }
  }

  // With P the probabilities:  dV = P' dO,  dS = P (dO V' - <dO, O>),  dQ = dS K,  dK = dS' Q.
  void backward_block(int64_t key) {
    float* const scores = scores_;
    float* const dscores = dscores_;
    const int64_t count = std::min(kKeyBlock, end_key() - key);
    score(key, count, scores);
    keys_by_lanes(v_, key, count, tile().dout_lanes, dscores);
    for_chunks(kTile, [&](auto at) HWY_ATTR {
      const Vec log_sum = at.load(tile().log_sums);
      const Vec dot = at.load(tile().dots);
      for (int64_t i = 0; i < count * kTile; i += kTile) {
        const Vec probability = exponential(at.load(scores + i) - log_sum);
        at.store(probability, scores + i);
        at.store(probability * (at.load(dscores + i) - dot), dscores + i);
      }
      for (int64_t i = 0; i < count && distances_ > 0; ++i) {
        at.add(at.load(dscores + i * kTile), dbias_ + distance_index(key + i));
      }
    });
    if (pairs_) {
      pair_keys(dscores, count, dscores_across_);
      pair_queries(scores, count);
      pair_queries(dscores, count);
    }
    mix_queries(scores, tile().dout, count, tile().count, dv_ + key * padded_);
    mix_queries(dscores, tile().q, count, tile().count, dk_ + key * padded_);
    mix_keys(pairs_ ? dscores_across_ : dscores, k_, key, count, tile().count,
             {tile().result, key > first_key()});
  }

  const kernel::Attention& call_;
  const Heads heads_;
  const AttentionMask& mask_;
  const int64_t queries_, all_keys_, keys_, distances_;
  bool backward_ = false;

  int64_t sequence_ = 0, key_head_ = 0, head_ = 0;
  Tile tiles_[kTileGroup];
  int64_t current_ = 0;

  Packed k_, v_;
  float *dk_ = nullptr, *dv_ = nullptr;                                       // [keys, padded]
  float *scores_ = nullptr, *dscores_ = nullptr, *dscores_across_ = nullptr;  // [keys, tile]
  float *bias_ = nullptr, *dbias_ = nullptr;                                  // [distances]
};

// A task is one key/value head of one sequence. With more threads than tasks, as for a single long
// sequence, several workers share each.
class Workers {
 public:
  Workers(const kernel::Attention& call, bool backward)
      : call_(call),
        backward_(backward),
        tasks_(call.queries.shape()[0] * call.options.heads.keys),
        cost_(call.keys_values.shape()[1] * (call.queries.shape()[1] + call.options.heads.size)),
        floats_(HeadWorker(call).use_scratch(nullptr, backward)) {
    const int64_t most = backward && call.relative_bias ? 1 : call.queries.shape()[1] / (4 * kTile);
    shares_ = std::max<int64_t>(1, std::min(most, thread_count() / std::max<int64_t>(1, tasks_)));
    scratch_ =
        Tensor::empty({shares_ > 1 ? tasks_ * shares_ : threads_for(tasks_, cost_), floats_});
  }

  template <typename Body>
  void run(const Body& body) const {
    parallel_for(tasks_ * shares_, cost_, [&](Range range) HWY_ATTR {
      for (int64_t i = range.begin; i < range.end; ++i) {
        HeadWorker worker = worker_at(shares_ > 1 ? i : range.thread);
        body(worker, i / shares_, Share{i % shares_, shares_});
      }
    });
  }

  void gather(const kernel::AttentionGradients& gradients) const {
    if (shares_ == 1) return;
    parallel_for(tasks_, cost_, [&](Range range) HWY_ATTR {
      for (int64_t task = range.begin; task < range.end; ++task) {
        worker_at(task * shares_).gather_key_gradients(task, shares_, floats_, gradients);
      }
    });
  }

 private:
  HeadWorker worker_at(int64_t slot) const {
    HeadWorker worker(call_);
    worker.use_scratch(address_of(scratch_) + slot * floats_, backward_);
    return worker;
  }

  const kernel::Attention& call_;
  bool backward_;
  int64_t tasks_, cost_, floats_, shares_;
  Tensor scratch_;
};

void forward(const kernel::Attention& call, const kernel::AttentionDetail& detail) {
  Workers(call, false).run([&](HeadWorker& worker, int64_t task, Share share) HWY_ATTR {
    worker.forward(task, share, detail);
  });
}

void backward(const kernel::Attention& call, const kernel::AttentionGradients& gradients) {
  const Workers workers(call, true);
  workers.run([&](HeadWorker& worker, int64_t task, Share share)
                  HWY_ATTR { worker.backward(task, share, gradients); });
  workers.gather(gradients);
}

void install(Kernels& table) {
  table.attention = forward;
  table.attention_backward = backward;
}

}  // namespace
}  // namespace tapeformer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

TAPEFORMER_DISPATCH(install_attention)

// Attention in f32 arithmetic, for any head size, and what the tiled kernels share with it. Every
// result has one owner, which works its probabilities out again, so nothing needs atomics.
#pragma once

#include "core/cuda/plugin/pack.cuh"

namespace tapeformer::cuda {

struct Range {
  int64_t begin, end;
  __device__ bool holds(int64_t i) const { return i >= begin && i < end; }
};

// One query head of one sequence: where its rows are, and which keys each query sees.
class Head {
 public:
  __device__ Head(const Attention& call, int64_t sequence, int64_t head)
      : c(call),
        sequence_(sequence),
        head_(head),
        key_head_(head / (call.heads / call.key_heads)),
        length_(call.keys) {
    if (has(c.key_lengths))
      length_ =
          larger<int64_t>(0, smaller<int64_t>(c.keys, element<int32_t>(c.key_lengths, sequence)));
    if (has(c.prefix_lengths)) prefix_ = element<int32_t>(c.prefix_lengths, sequence);
    if (has(c.key_starts)) start_ = larger<int64_t>(0, element<int32_t>(c.key_starts, sequence));
  }

  // A later head that has the same keys.
  __device__ Head after(int64_t heads) const {
    Head other = *this;
    other.head_ += heads;
    return other;
  }

  __device__ int64_t query_at(int64_t query) const {
    return (sequence_ * c.queries + query) * c.query_columns + head_ * c.size;
  }
  __device__ int64_t output_at(int64_t query) const {
    return ((sequence_ * c.queries + query) * c.heads + head_) * c.size;
  }
  __device__ int64_t statistic_at(int64_t query) const {
    return (sequence_ * c.heads + head_) * c.queries + query;
  }
  __device__ int64_t key_at(int64_t key) const {
    return (sequence_ * c.stored_keys + key + 1) * c.key_columns -
           (2 * c.key_heads - key_head_) * c.size;
  }
  __device__ int64_t value_at(int64_t key) const { return key_at(key) + c.key_heads * c.size; }

  // Neither end of this goes down as the query goes up.
  __device__ Range keys_seen(int64_t query) const {
    const int64_t position = c.first_query + query;
    Range keys = {start_, c.causal ? smaller(length_, larger(position + 1, prefix_)) : length_};
    if (c.window > 0)
      keys = {larger(start_, position - c.window + 1), smaller(keys.end, position + c.window)};
    return {smaller(keys.begin, keys.end), keys.end};
  }
  // Whether each of these queries sees each of these keys.
  __device__ bool sees_all(Range queries, Range keys) const {
    return keys_seen(queries.end - 1).begin <= keys.begin &&
           keys.end <= keys_seen(queries.begin).end;
  }
  // The queries that see at least one of these keys.
  __device__ Range queries_near(Range keys) const {
    keys = {larger(start_, keys.begin), smaller(length_, keys.end)};
    int64_t begin = c.causal && keys.begin >= prefix_ ? keys.begin - c.first_query : 0;
    int64_t end = keys.begin < keys.end ? c.queries : 0;
    if (c.window > 0) {
      begin = larger(begin, keys.begin - c.window + 1 - c.first_query);
      end = smaller(end, keys.end - 1 + c.window - c.first_query);
    }
    return {larger<int64_t>(0, begin), larger<int64_t>(0, end)};
  }

  __device__ float bias(int64_t query, int64_t key) const {
    return load_or(c.bias, (c.distances / 2 + c.first_query + query - key) * c.heads + head_, 0);
  }
  // With the soft cap, which the tiled kernels have no registers to spare for.
  __device__ float score(int64_t query, int64_t key) const {
    const float plain = c.scale * dot(c.q, query_at(query), c.kv, key_at(key)) + bias(query, key);
    return c.cap > 0 ? c.cap * tanhf(plain / c.cap) : plain;
  }
  __device__ float probability(int64_t query, int64_t key) const {
    return expf(score(query, key) - element(c.log_sums, statistic_at(query)));
  }
  // The gradient of the score whose probability is p, before any cap.
  __device__ float slope(float p, int64_t query, int64_t key) const {
    if (c.cap > 0) {
      const float tanh = score(query, key) / c.cap;
      p *= 1 - tanh * tanh;
    }
    return p * (dot(c.dout, output_at(query), c.kv, value_at(key)) -
                element(c.dots, statistic_at(query)));
  }

  __device__ float dot(const Array& a, int64_t at_a, const Array& b, int64_t at_b) const {
    float total = 0;
    for (int64_t i = 0; i < c.size; i += kPack)
      total += (load(a, Place{at_a + i, c.size - i}) * load(b, Place{at_b + i, c.size - i})).sum();
    return total;
  }

 private:
  const Attention& c;
  int64_t sequence_, head_, key_head_, length_, prefix_ = 0, start_ = 0;
};

// A weighted sum of rows, in the shared memory of a block that is one warp. The lanes first take a
// row each, to work out its weight, and then share the columns.
class RowMixer {
 public:
  static size_t shared_bytes(int64_t size, int mixers) {
    return sizeof(float) * mixers * (kWarp + size);
  }

  __device__ RowMixer(int64_t size, int index)
      : weights_(shared_memory<float>() + index * (kWarp + size)), size_(size) {
    for (int64_t j = threadIdx.x; j < size_; j += kWarp) weights_[kWarp + j] = 0;
  }

  // Adds up to 32 rows, which start at `first`. `weight` is that of this lane's row.
  __device__ void add(float weight, const Array& rows, int64_t first, int64_t stride,
                      int64_t count) {
    weights_[threadIdx.x] = weight;
    __syncthreads();
    for (int64_t j = threadIdx.x; j < size_; j += kWarp) {
      float total = 0;
      for (int64_t i = 0; i < smaller<int64_t>(kWarp, count); ++i)
        total += weights_[i] * load(rows, first + i * stride + j);
      weights_[kWarp + j] += total;
    }
    __syncthreads();
  }

  __device__ void write(const Array& out, int64_t first, float scale) const {
    for (int64_t j = threadIdx.x; j < size_; j += kWarp)
      store(out, first + j, scale * weights_[kWarp + j]);
  }

 private:
  float* weights_;  // and after them the sums
  int64_t size_;
};

// A block for each query of each head.
__global__ void __launch_bounds__(kWarp, 16) attend(const Attention c) {
  const int64_t index = blockIdx.x, query = index % c.queries;
  const Head head(c, index / c.queries / c.heads, index / c.queries % c.heads);
  const Range keys = head.keys_seen(query);
  float own_largest = -INFINITY, own_total = 0;
  for (int64_t key = keys.begin + threadIdx.x; key < keys.end; key += kWarp) {
    const float score = head.score(query, key), next = fmaxf(own_largest, score);
    own_total = own_total * expf(own_largest - next) + expf(score - next);
    own_largest = next;
  }
  const float largest = Team{kWarp}.largest(own_largest);
  const float total = Team{kWarp}.sum(own_total == 0 ? 0 : own_total * expf(own_largest - largest));

  RowMixer mixed(c.size, 0);
  float entropy = 0;
  for (int64_t first = keys.begin; first < keys.end; first += kWarp) {
    const int64_t key = first + threadIdx.x;
    const float p = key < keys.end ? expf(head.score(query, key) - largest) / total : 0;
    if (p > 0) entropy -= p * logf(p);
    if (key < keys.end) store(c.probabilities, index * c.stored_keys + key, p);
    mixed.add(p, c.kv, head.value_at(first), c.key_columns, keys.end - first);
  }
  mixed.write(c.out, head.output_at(query), 1);
  if (has(c.entropies)) entropy = Team{kWarp}.sum(entropy);
  if (threadIdx.x != 0) return;
  element(c.log_sums, index) = largest + logf(total);
  store(c.entropies, index, entropy);
  store(c.largest_scores, index, largest);
}

__device__ inline void query_gradients(const Attention& c, int64_t index) {
  const int64_t query = index % c.queries;
  const Head head(c, index / c.queries / c.heads, index / c.queries % c.heads);
  const Range keys = head.keys_seen(query);
  RowMixer dq(c.size, 0);
  for (int64_t first = keys.begin; first < keys.end; first += kWarp) {
    const int64_t key = first + threadIdx.x;
    const float slope = key < keys.end ? head.slope(head.probability(query, key), query, key) : 0;
    dq.add(slope, c.kv, head.key_at(first), c.key_columns, keys.end - first);
  }
  dq.write(c.dq, head.query_at(query), c.scale);
}

__device__ inline void key_gradients(const Attention& c, int64_t index) {
  const int64_t key = index % c.keys, group = c.heads / c.key_heads;
  RowMixer dk(c.size, 0), dv(c.size, 1);
  for (int64_t member = 0; member < group; ++member) {
    const Head head(c, index / c.keys / c.key_heads, index / c.keys % c.key_heads * group + member);
    const Range queries = head.queries_near({key, key + 1});
    for (int64_t first = queries.begin; first < queries.end; first += kWarp) {
      const int64_t query = first + threadIdx.x;
      const bool seen = query < queries.end;
      const float p = seen ? head.probability(query, key) : 0;
      dk.add(seen ? head.slope(p, query, key) : 0, c.q, head.query_at(first), c.query_columns,
             queries.end - first);
      dv.add(p, c.dout, head.output_at(first), c.heads * c.size, queries.end - first);
    }
    if (member + 1 < group) continue;
    dk.write(c.dkv, head.key_at(key), c.scale);
    dv.write(c.dkv, head.value_at(key), 1);
  }
}

// A block for each key of each key head, and then one for each query of each head.
__global__ void __launch_bounds__(kWarp, 16) attention_gradients(const Attention c) {
  const int64_t keys = c.batch * c.key_heads * c.keys;
  blockIdx.x < keys ? key_gradients(c, blockIdx.x) : query_gradients(c, blockIdx.x - keys);
}

// kDots has an item for each query of each head, and kBias one for each of [batch, distances,
// heads].
__device__ inline void do_item(const Attention& c, int64_t i) {
  if (c.pass == Attention::kDots) {
    const Head head(c, i / c.queries / c.heads, i / c.queries % c.heads);
    const int64_t at = head.output_at(i % c.queries);
    element(c.dots, i) = head.dot(c.out, at, c.dout, at);
    return;
  }
  const Head head(c, i / c.heads / c.distances, i % c.heads);
  float total = 0;
  for (int64_t query = 0; query < c.queries; ++query) {
    const int64_t key = c.distances / 2 + c.first_query + query - i / c.heads % c.distances;
    if (head.keys_seen(query).holds(key))
      total += head.slope(head.probability(query, key), query, key);
  }
  element(c.dbias, i) = total;
}

}  // namespace tapeformer::cuda

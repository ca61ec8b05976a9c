#include <cmath>
#include <numeric>

#include "core/device.h"
#include "core/random.h"
#include "tests/core/reference.h"

namespace tapeformer {
namespace {

struct AttentionCase {
  int64_t queries, keys;
  AttentionOptions options;
  bool biased = false;

  bool sees(int64_t sequence, int64_t position, int64_t key) const {
    const AttentionMask& mask = options.mask;
    const bool in_prefix = mask.prefix_lengths && key < mask.prefix_lengths.ints()[sequence];
    return (!mask.causal || key <= position || in_prefix) &&
           (!mask.key_lengths || key < mask.key_lengths.ints()[sequence]) &&
           (!mask.key_starts || key >= mask.key_starts.ints()[sequence]) &&
           (mask.window == 0 || std::abs(position - key) < mask.window);
  }

  // The textbook form, with the whole row of scores.
  Values reference(const Values& q, const Values& kv, const Values& bias) const {
    const Heads& heads = options.heads;
    const int64_t q_width = std::ssize(q) / (2 * queries);
    const int64_t kv_width = std::ssize(kv) / (2 * keys);
    Values out;
    for (int64_t row = 0; row < 2 * queries * heads.queries; ++row) {
      const int64_t head = row % heads.queries;
      const int64_t sequence = row / heads.queries / queries;
      const int64_t position = options.mask.first_query + row / heads.queries % queries;
      const double* query = &q[row / heads.queries * q_width + head * heads.size];
      Values mixed(heads.size);
      double sum = 0;
      for (int64_t j = 0; j < keys; ++j) {
        if (!sees(sequence, position, j)) continue;
        const double* key = &kv[(sequence * keys + j + 1) * kv_width - 2 * heads.key_width() +
                                head / (heads.queries / heads.keys) * heads.size];
        const double score =
            options.scale * std::inner_product(query, query + heads.size, key, 0.0) +
            (biased ? bias[(keys - 1 + position - j) * heads.queries + head] : 0);
        const double weight =
            std::exp(options.cap > 0 ? options.cap * std::tanh(score / options.cap) : score);
        sum += weight;
        for (int64_t i = 0; i < heads.size; ++i) mixed[i] += weight * key[heads.key_width() + i];
      }
      for (const double value : mixed) out.push_back(sum > 0 ? value / sum : 0);
    }
    return out;
  }
};

TEST_P(KernelTest, Attention) {
  set_thread_count(4);
  const auto two = [](int32_t a, int32_t b) { return Tensor::from_ints({2}, {a, b}); };
  std::vector<AttentionCase> cases = {
      {1, 1, {{1, 1, 1}, 1, {.causal = true}}},
      {107, 107, {{2, 2, 5}, 0.4F, {.causal = true}}},
      {259, 259, {{2, 1, 3}, 0.4F, {.causal = true}}},  // two threads share each sequence
      {37, 37, {{4, 2, 19}, 0.2F, {.key_lengths = two(37, 20)}}, true},
      {37, 37, {{2, 1, 32}, 0.2F, {true, two(21, 2), two(30, 37)}}, true},
      {71, 71, {{1, 1, 8}, 0.3F, {.causal = true, .key_lengths = two(71, 9), .window = 6}}},
      {131, 131, {{2, 1, 8}, 0.3F, {true, two(70, 0)}}},  // five with sizes that suit a GPU's tiles
      {67, 67, {{1, 1, 40}, 0.2F, {.window = 35}}, true},
      {150, 150, {{1, 1, 8}, 0.3F, {.window = 140}}},  // with tiles that need no mask
      {3, 69, {{1, 1, 72}, 0.1F, {.key_lengths = two(0, 66)}}},
      {2, 40, {{2, 1, 16}, 0.3F, {.causal = true, .first_query = 33}}, true},
      {203, 203, {{1, 1, 8}, 0.3F, {.causal = true, .key_starts = two(131, 1)}}},  // left-padded
      {37, 37, {{2, 1, 8}, 0.3F, {true, two(21, 9), {}, 0, 0, two(5, 37)}}, true},
      {1, 40, {{2, 1, 6}, 0.3F, {true, {}, {}, 9, 33, two(29, 3)}}, true},
      {1, 40, {{4, 2, 19}, 0.3F, {true, {}, {}, 21, 33, two(29, 3)}}},  // a new token
      {1, 37, {{1, 1, 16}, 0.3F, {.key_lengths = two(0, 35)}}},
      {101, 101, {{2, 1, 8}, 0.5F, {.causal = true}, 1.5F}},  // with a soft cap
      {37, 37, {{1, 1, 5}, 0.5F, {.window = 9}, 0.8F}, true},
      {41, 41, {{1, 1, 3}, 0.5F, {.window = 4}}},
      {5, 103, {{2, 2, 7}, 0.4F, {.key_lengths = two(0, 101)}}},  // across; one sees no key
      {3, 40, {{2, 1, 7}, 0.4F, {.causal = true, .first_query = 33}}, true}};  // from a cache
  Random random(7);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int32_t>(random.below(most)); };
  for (int i = 0; i < 8; ++i) {  // runs of keys that begin and end anywhere
    const int64_t length = up_to(50);
    const AttentionMask mask{.causal = i % 2 == 0,
                             .key_lengths = two(up_to(length), up_to(length)),
                             .window = i % 4 < 2 ? 0 : up_to(length)};
    cases.push_back({length, length, {{1, 1, up_to(20)}, 0.3F, mask}, i >= 4});
  }
  for (int i = 0; i < 4; ++i) {
    cases.push_back(cases[cases.size() - 2 * i - 2]);
    const int64_t length = cases.back().keys;
    cases.back().options.mask.key_starts = two(up_to(length), up_to(length));
  }
  for (const AttentionCase& c : cases) {
    SCOPED_TRACE(c.queries);
    const Heads& heads = c.options.heads;
    const bool packed = c.queries == c.keys;
    Vars inputs = {activations({2, c.queries, heads.packed_width()})};
    if (!packed) inputs.push_back(activations({2, c.keys, 2 * heads.key_width()}));
    if (c.biased) inputs.push_back(weights({2 * c.keys - 1, heads.queries}));
    expect_match(
        inputs,
        [&](const Vars& v) {
          return attention(v[0], v[packed ? 0 : 1], c.options, c.biased ? v.back() : Var());
        },
        [&](const Arrays& a) { return c.reference(a[0], a[packed ? 0 : 1], a.back()); });
  }
}

}  // namespace
}  // namespace tapeformer

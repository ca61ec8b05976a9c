#include "core/cuda/call_summary.h"

#include <algorithm>
#include <array>
#include <map>

namespace tapeformer::cuda {
namespace {

// A kernel that works in place names one array twice.
int64_t bytes_of(std::initializer_list<Array> arrays) {
  std::map<std::byte*, int64_t> distinct;
  for (const Array& array : arrays) distinct[array.data] = array.bytes;
  int64_t total = 0;
  for (const auto& [data, bytes] : distinct) total += bytes;
  return total;
}

std::string directed(const std::string& kind, bool backward) {
  return backward ? kind + " backward" : kind;
}
std::string directed(const std::string& kind, const Array& gradient) {
  return directed(kind, gradient.data != nullptr);
}

CallSummary summarise(const Fill& c) {
  const auto bytes = static_cast<int64_t>(c.bytes);
  return {c.from != nullptr ? "upload" : "zero", {bytes}, bytes};
}
// A product may take only part of an array, so its sizes count.
CallSummary summarise(const Gemm& c) {
  const auto size = [](const Array& array) { return array.bf16 ? 2 : 4; };
  return {"gemm",
          {c.batch, c.m, c.n, c.k},
          c.batch * (c.k * (c.m + c.n) * size(c.a) + c.m * c.n * size(c.out)) + c.bias.bytes};
}
CallSummary summarise(const Sums& c) {
  return {"sums", {c.outer, c.terms, c.inner}, bytes_of({c.x, c.out})};
}
CallSummary summarise(const ManySums& c) {
  return {"sums", {c.table.bytes / int64_t{sizeof(ListedSums)}}, c.bytes};
}
CallSummary summarise(const Combine& c) {
  return {"combine", {c.elements}, bytes_of({c.a, c.b, c.out})};
}
CallSummary summarise(const Convert& c) { return {"convert", {c.count}, bytes_of({c.from, c.to})}; }
CallSummary summarise(const Strided& c) {
  return {c.op == Strided::kCopy ? "copy" : "arithmetic",
          {std::begin(c.sizes), std::end(c.sizes)},
          bytes_of({c.a.array, c.b.array, c.out.array})};
}
CallSummary summarise(const Unary& c) {
  return {directed("unary", c.dy), {c.elements}, bytes_of({c.x, c.y, c.dy, c.dx})};
}
CallSummary summarise(const RunningSums& c) {
  return {"cumsum", {c.count, c.terms}, bytes_of({c.x, c.out})};
}
CallSummary summarise(const Pick& c) {
  return {directed("gather", c.backward), {c.count}, bytes_of({c.indices, c.x, c.y})};
}
CallSummary summarise(const Activate& c) {
  return {
      directed("activation", c.dx), {c.rows, c.width}, bytes_of({c.x, c.bias, c.y, c.dx, c.dbias})};
}
CallSummary summarise(const Lookup& c) {
  return {"embedding", {c.ids.bytes / 4, c.width}, bytes_of({c.ids, c.table, c.y})};
}
// A pass reaches no more rows of the table than it has of its own.
CallSummary summarise(const AddRows& c) {
  return {"embedding backward",
          {c.row_count, c.width},
          bytes_of({c.sorted, c.rows, c.carried}) +
              (c.spread == 1 ? c.table.bytes : std::min(c.table.bytes, c.rows.bytes))};
}
CallSummary summarise(const Angles& c) {
  return {"rope angles", {c.count}, bytes_of({c.positions, c.frequencies, c.table})};
}
CallSummary summarise(const Drop& c) {
  return {"dropout", {c.count}, bytes_of({c.x, c.keys, c.out})};
}
CallSummary summarise(const Rotate& c) {
  return {"rope", {c.count}, bytes_of({c.x, c.angles, c.out})};
}
CallSummary summarise(const Blend& c) {
  return {"mix", {c.count}, bytes_of({c.x, c.weights, c.out})};
}
CallSummary summarise(const BlendSlopes& c) {
  return {"mix backward", {c.count, c.width}, summarise(c.blend).bytes};
}
CallSummary summarise(const Sinkhorn& c) {
  return {directed("sinkhorn", c.dy),
          {c.count, c.size, c.size},
          bytes_of({c.logits, c.y, c.sums, c.dy, c.dlogits})};
}
CallSummary summarise(const Update& c) {
  return {"update",
          {c.count},
          bytes_of({c.pieces, c.values, c.gradients, c.first_moments, c.second_moments, c.rounded,
                    c.directions})};
}
CallSummary summarise(const Softmax& c) {
  return {directed("softmax", c.dy), {c.count, c.width}, bytes_of({c.x, c.y, c.dy, c.dx})};
}
CallSummary summarise(const Argmax& c) {
  return {"argmax", {c.count, c.width}, bytes_of({c.x, c.columns})};
}
CallSummary summarise(const Largest& c) {
  return {"top_k", {c.count, c.width}, bytes_of({c.x, c.columns})};
}
CallSummary summarise(const CrossEntropy& c) {
  return {directed("cross_entropy", c.dlogits),
          {c.count, c.width},
          bytes_of({c.logits, c.targets, c.log_sums, c.losses, c.dlogits})};
}
CallSummary summarise(const Norm& c) {
  return {directed("norm", c.backward),
          {c.count, c.width},
          bytes_of({c.x, c.gain, c.bias, c.statistics, c.y, c.stream, c.branch, c.other, c.dgain,
                    c.dbias})};
}
CallSummary summarise(const Attention& c) {
  constexpr std::array kPasses = {"", " dots", " backward", " bias backward"};
  int64_t bytes = bytes_of({c.q, c.kv, c.bias, c.log_sums});
  if (c.pass == Attention::kForward)
    bytes += bytes_of({c.out, c.largest_scores, c.entropies, c.probabilities});
  if (c.pass == Attention::kDots) bytes = bytes_of({c.out, c.dout, c.dots});
  if (c.pass == Attention::kGradients) bytes += bytes_of({c.dout, c.dots, c.dq, c.dkv});
  if (c.pass == Attention::kBias) bytes += bytes_of({c.dout, c.dots, c.dbias});
  return {std::string("attention") + kPasses.at(c.pass),
          {c.batch, c.heads, c.queries, c.keys, c.size},
          bytes};
}

}  // namespace

CallSummary summary_of(const Call& call) {
  return std::visit([](const auto& each) { return summarise(each); }, call);
}

}  // namespace tapeformer::cuda

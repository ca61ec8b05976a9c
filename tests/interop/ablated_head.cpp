// Zeroes the second head of a model's second block through a hook. Writes the logits of one
// sequence, and each parameter's gradient of its next-token loss, as .npy files.
//
//   ablated_head MODEL FOLDER plain|recompute ID...

#include "autograd/tape.h"
#include "core/check.h"
#include "train/io/npy.h"
#include "train/tapeformer.h"

namespace tapeformer {
namespace {

void write_ablation(const Transformer& model, const std::filesystem::path& folder, bool recompute,
                    const std::vector<int32_t>& ids) {
  const Tensor keep = Tensor::full({model.config().heads, 1}, 1);
  keep.mutable_floats()[1] = 0;
  Hooks hooks;
  hooks.edit("decoder.blocks.1.attention.heads",
             [&](const Site&, const Var& x) { return x * Var(keep); });

  const Shape shape = {1, std::ssize(ids) - 1};
  Tape tape;
  const Var logits = model({.tokens = {Tensor::from_ints(shape, {ids.begin(), ids.end() - 1})},
                            .recompute = recompute,
                            .hooks = &hooks});
  write_npy(folder / "logits.npy", logits.value());
  tape.backward(
      mean(cross_entropy(logits, Tensor::from_ints(shape, {ids.begin() + 1, ids.end()}))));
  for (const Parameter& parameter : model.parameters().all()) {
    write_npy(folder / (parameter.spec().name + ".npy"), parameter.var().gradient());
  }
}

}  // namespace
}  // namespace tapeformer

int main(int argc, char** argv) {
  try {
    tapeformer::check(argc >= 6, "usage: ablated_head MODEL FOLDER plain|recompute ID...");
    std::vector<int32_t> ids;
    for (int i = 4; i < argc; ++i) ids.push_back(std::stoi(argv[i]));
    tapeformer::write_ablation(tapeformer::Model::load(argv[1]).transformer(), argv[2],
                               std::string(argv[3]) == "recompute", ids);
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}

#include "train/formats/architectures/architecture.h"

namespace tapeformer {

StoredForm after_two_rows() {
  return {[](const Shape& ours) { return ours.with(0, ours[0] + 2); },
          [](const Var& ours) {
            return concat({Var(Tensor::zeros(ours.shape().with(0, 2))), ours}, 0);
          },
          [](const Var& stored) { return slice(stored, 0, 2, stored.shape()[0]); }};
}

// Each line names a file of this folder, which defines `Architecture <name>_architecture()`.
const std::vector<Architecture>& architectures() {
  static const std::vector<Architecture> all = [] {
    std::vector<Architecture> list;
#define TAPEFORMER_ARCHITECTURE(name)        \
  extern Architecture name##_architecture(); \
  list.push_back(name##_architecture())
    TAPEFORMER_ARCHITECTURE(gpt2);
    TAPEFORMER_ARCHITECTURE(opt);
    TAPEFORMER_ARCHITECTURE(openai_gpt);
    TAPEFORMER_ARCHITECTURE(llama);
    TAPEFORMER_ARCHITECTURE(qwen3);
    TAPEFORMER_ARCHITECTURE(qwen3_moe);
    TAPEFORMER_ARCHITECTURE(qwen2);
    TAPEFORMER_ARCHITECTURE(gemma3);
    TAPEFORMER_ARCHITECTURE(olmo2);
    TAPEFORMER_ARCHITECTURE(gpt_neox);
    TAPEFORMER_ARCHITECTURE(bert);
    TAPEFORMER_ARCHITECTURE(distilbert);
    TAPEFORMER_ARCHITECTURE(roberta);
    TAPEFORMER_ARCHITECTURE(xlm_roberta);
    TAPEFORMER_ARCHITECTURE(mpnet);
    TAPEFORMER_ARCHITECTURE(modernbert);
    TAPEFORMER_ARCHITECTURE(t5);
    TAPEFORMER_ARCHITECTURE(marian);
    TAPEFORMER_ARCHITECTURE(pegasus);
    TAPEFORMER_ARCHITECTURE(bart);
    TAPEFORMER_ARCHITECTURE(whisper);
#undef TAPEFORMER_ARCHITECTURE
    return list;
  }();
  return all;
}

}  // namespace tapeformer

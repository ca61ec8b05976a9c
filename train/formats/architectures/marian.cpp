// Marian: the 2017 encoder-decoder, which is Pegasus under Post-Norm.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {
namespace {

void describe_marian(ConfigFields& f, ModelConfig& m) {
  m.norm_placement = NormPlacement::kPost;
  pegasus_describe(f, m);
  f.constant("share_encoder_decoder_embeddings", true);
  f.constant("decoder_vocab_size", *m.vocab_size);
}

}  // namespace

Architecture marian_architecture() {
  Architecture marian = pegasus_architecture();
  marian.model_type = "marian";
  marian.model_class = "MarianMTModel";
  marian.describe = describe_marian;
  return marian;
}

}  // namespace tapeformer

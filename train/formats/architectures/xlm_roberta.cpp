// XLM-R: RoBERTa under another name, with a SentencePiece tokenizer.

#include "train/formats/architectures/architecture.h"

namespace tapeformer {

Architecture xlm_roberta_architecture() {
  Architecture result = roberta_architecture();
  result.model_type = "xlm-roberta";
  result.model_class = "XLMRobertaForMaskedLM";
  result.class_stem = "XLMRoberta";
  return result;
}

}  // namespace tapeformer

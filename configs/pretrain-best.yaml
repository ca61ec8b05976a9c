# As pretrain, with a block that learns more in the same time. It does not export to GGUF.
#   tapeformer train pretrain-best data.path=notes/ train.minutes=10
extends: pretrain.yaml
model:
  block: speedrun
  window: [32, 0]
data:
  bpe_pattern: gpt2

# quickstart.yaml with the block of shakespeare-best.yaml, and rates to suit. It reaches a lower
# loss in the same number of steps, and exports as Qwen3.
#   tapeformer train configs/quickstart-modern.yaml data.path=book.txt
extends: quickstart.yaml
model:
  ffn_width: 256
  norm: rmsnorm
  activation: swiglu
  positions: rope
  rope_base: 500
  qk_norm: head
  tie_embeddings: false
  init: fan_in
  zero_init_outputs: true
  bias: false
data:
  bpe_pattern: qwen2  # with data.tokenizer=bpe. Ollama assumes it of a Qwen3
optimizer:
  lr: 0.008
  embedding_lr: 0.03
  head_lr: 0.005
  momentum: 0.9
  weight_decay: 0.1
schedule:
  warmup_steps: 5
  decay_fraction: 0.8
  final_lr_fraction: 0.01

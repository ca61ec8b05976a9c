# The best small GPT that this machine can make from a folder in so many minutes. It is a Qwen3, so
# llama.cpp and Ollama run it. The run chooses its sizes and rates; see docs/pretraining.md.
#   tapeformer train pretrain data.path=notes/ train.minutes=10
model:
  head_size: 64
  norm: rmsnorm
  activation: swiglu
  positions: rope
  qk_norm: head
  tie_embeddings: false
  bias: false
  init: fan_in
  zero_init_outputs: true
  induction_init: true
data:
  tokenizer: bpe
  bpe_pattern: qwen2
optimizer:
  name: muon
  lr: 0.008
  head_lr: 0.005
  betas: [0.8, 0.95]
schedule:
  warmup_steps: 5
  decay: wsd
  decay_fraction: 0.8
  final_lr_fraction: 0.01
train:
  minutes: 2
  eval_windows: 32
diagnostics:
  every: 100

# A short fine-tune of a published model, which gives the architecture, weights and tokenizer:
#   tapeformer train configs/fine-tune.yaml init_from=gpt2 data.path=input.txt
model:
  context: 256
data:
  validation_fraction: 0.01  # scoring is slow at this size
optimizer:
  lr: 1.0e-4
  betas: [0.9, 0.95]
  weight_decay: 0.01
schedule:
  warmup_steps: 3
  decay: linear
train:
  steps: 20
  batch_size: 2
  eval_every: 10
  eval_windows: 4
  log_every: 1
diagnostics:
  every: 0

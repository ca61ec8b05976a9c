# A small GPT-2 that learns to write in under a minute on two cores. `./run demo` makes its text.
# For your own:  tapeformer train configs/quickstart.yaml data.path=book.txt
model:
  layers: 3
  heads: 4
  width: 96
  context: 64
data:
  path: ../data/fortunes.txt
  tokenizer: char
optimizer:
  name: muon
  lr: 6.0e-3
  matrix_lr: 0.02
  betas: [0.8, 0.95]
  weight_decay: 0.01
schedule:
  warmup_steps: 20
  decay: wsd
  decay_fraction: 0.7
  final_lr_fraction: 0.0
train:
  steps: 1200
  batch_size: 16
  eval_every: 200

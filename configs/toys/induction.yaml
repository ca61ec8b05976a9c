# Induction heads (Olsson et al., 2022). Two layers of attention alone learn to repeat a list. The
# loss falls when a head starts to look just after the current token's earlier occurrence.
#   tapeformer train toys/induction --out runs/induction
#   tapeformer inspect runs/induction --prompt '7 3 41 9 22 5 <sep> 7 3 41' --out heads.html
model:
  layers: 2
  heads: 2
  width: 64
  ffn_width: 0
  context: 50
  positions: rope
  init: fan_in
  tie_embeddings: false
data:
  path: toy:repeat-64
  tokenizer: word
  validation_fraction: 0.02
objective:
  kind: pairs
optimizer:
  lr: 3.0e-3
  weight_decay: 0.01
schedule:
  warmup_steps: 20
  decay: constant
train:
  steps: 1000
  batch_size: 32
  eval_every: 25
  eval_windows: 64
  eval_at_start: true
  checkpoint_every: 500
  keep_every: 100
diagnostics:
  every: 25

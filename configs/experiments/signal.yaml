# Signal and gradient through untrained stacks. It needs no data:
#   tapeformer probe configs/experiments/signal.yaml --depths 2,8,32,64 --placements pre,post --seeds 16
model:
  width: 64
  heads: 4
  context: 16
  vocab_size: 65
  activation: gelu
  init: fan_in
  tie_embeddings: false
train:
  batch_size: 4

# T5 small: 60,506,624 parameters. T5 leaves the scores unscaled and starts its queries smaller;
# the usual scale, kept here, is the same model.
model:
  family: encoder_decoder
  layers: 6
  heads: 8
  width: 512
  context: 512
  vocab_size: 32128
  norm: rmsnorm
  norm_eps: 1.0e-6
  activation: relu
  positions: relative
  bias: false
  init: xavier
  dropout: 0.1
data:
  tokenizer: bpe
  vocab_size: 32128
schedule:
  warmup_steps: 10000
  decay: inverse_sqrt
train:
  steps: 524288
  batch_size: 128
  micro_batch_size: 4

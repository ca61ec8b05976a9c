# OLMo 2's block: a norm on each sub-layer's output only, QK-norm over all heads, and z-loss.
extends: llama-tiny.yaml
model:
  norm_placement: output
  kv_heads: null
  qk_norm: full
  rope_base: 500000
  init: normal
objective:
  z_loss: 1.0e-5

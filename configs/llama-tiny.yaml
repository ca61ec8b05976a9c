# Llama's block: RMSNorm, RoPE, SwiGLU, grouped-query attention, no biases and an untied head.
extends: quickstart.yaml
model:
  width: 128
  kv_heads: 2
  norm: rmsnorm
  norm_eps: 1.0e-6
  activation: swiglu
  positions: rope
  bias: false
  tie_embeddings: false
train:
  steps: 800

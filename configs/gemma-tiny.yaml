# Gemma 3's block: a norm on both sides of each sub-layer, QK-norm by head, GeGLU, and local layers
# between the global ones, each kind with its own RoPE base.
extends: llama-tiny.yaml
model:
  norm_placement: sandwich
  activation: geglu
  qk_norm: head
  window: [32, 32, 0]
  rope_base: [10000, 10000, 1000000]
  embedding_scale: 11.313708498984761  # sqrt(width)
  tie_embeddings: true

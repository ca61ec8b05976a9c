# A step of pretrain.yaml, with the model that it chooses for ten minutes on two cores.
extends: recipe.yaml
model: {layers: 3, heads: 3, width: 192, ffn_width: 512, context: 512, window: 0, rope_base: 40000, vocab_size: 4096}
data: {vocab_size: 4096}

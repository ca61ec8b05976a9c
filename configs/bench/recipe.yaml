# A careful user's own recipe for about two minutes on two cores: shakespeare-best's kind of block,
# with a BPE. `./run bench pretrain` measures the pretrain recipes against it.
model: {layers: 4, heads: 4, width: 128, ffn_width: 320, context: 256, window: [32, 256], norm: rmsnorm,
        activation: swiglu, positions: rope, rope_base: 500, qk_norm: head, tie_embeddings: false, init: fan_in,
        zero_init_outputs: true, bias: false, vocab_size: 2048}
data: {tokenizer: bpe, vocab_size: 2048}
optimizer: {name: muon, lr: 0.008, matrix_lr: 0.02, embedding_lr: 0.03, head_lr: 0.005, momentum: 0.9,
            betas: [0.8, 0.95], weight_decay: 0.05}
schedule: {warmup_steps: 5, decay: wsd, decay_fraction: 0.8, final_lr_fraction: 0.01}
train: {steps: 2000, batch_size: 8, eval_every: 0, eval_windows: 16}

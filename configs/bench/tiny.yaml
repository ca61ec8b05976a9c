# The shape of shakespeare.yaml. Each file here equals a workload of tests/bench/torch_step.py.
model: {layers: 4, heads: 4, width: 128, context: 64, vocab_size: 65}
train: {batch_size: 12}
optimizer: {name: adamw, lr: 3.0e-4, betas: [0.9, 0.999], weight_decay: 0.01, clip_norm: 1.0}
schedule: {warmup_steps: 0, decay: constant}

# Speech to text, from a folder of clips with a metadata.csv of file_name and transcription.
#   tapeformer train tasks/transcribe init_from=hf:openai/whisper-tiny data.path=clips
# The encoder is frozen, so it reads each clip only once. To teach it a new voice or language too,
# add 'train.freeze=[encoder.positions]'.
extends: base.yaml
model:  # these stand until init_from brings its own
  family: encoder_decoder
  mel_bins: 80
objective:
  kind: transcribe
optimizer:
  lr: 1.0e-4
schedule:
  warmup_steps: 10
train:
  freeze: [encoder]
  batch_size: 8
  micro_batch_size: 4
  eval_windows: 32

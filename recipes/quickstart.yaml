# Under a minute on two cores: a tiny byte-level model on the source of Python's standard library.
model:
  attention: gqa
  d_model: 128
  n_layers: 3
  n_heads: 8
data:
  path: stdlib
  tokenizer: bytes
  seq_len: 128
  batch_size: 16
  eval_tokens: 32768
optimizer:
  lr: 3e-3
trainer:
  max_steps: 600

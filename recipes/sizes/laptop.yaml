# 4M parameters on 16M tokens, with a tokenizer trained on your text. Needs data.path.
model:
  d_model: 256
  n_layers: 4
  n_heads: 8
data:
  tokenizer: bpe:4096
  seq_len: 512
  batch_size: 8
optimizer:
  lr: 2e-3
  warmup: 200
trainer:
  max_steps: 4000

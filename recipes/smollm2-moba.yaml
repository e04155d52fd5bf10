# SmolLM2-135M, trained further with MoBA's routing switched on, for 0.5B tokens. Needs data.path.
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  routing:
    block_size: 512
    top_k: 3
    full_layers: [-3, -2, -1]  # the paper also keeps the last few layers full
data:
  seq_len: 8192  # SmolLM2's own context
  batch_size: 32
  micro_batch_size: 2
  eval_tokens: 1048576
optimizer:
  lr: 1e-4
  betas: [0.9, 0.95]
  warmup: 100
trainer:
  max_steps: 2000

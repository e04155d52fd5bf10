# Which way of shrinking the cache forgets? Recall of 16 key-value pairs, 64 tokens long.
base:
  - recall-64
  - data: {path: "probe:recall:16", seq_len: 64, batch_size: 16}
    trainer: {max_steps: 400, devices: 1}
arms:
  mha: mha
  mqa: mqa
  mla: mla
  window: {model.window: 16}
metric: val/accuracy
smallest_difference: 0.05

# What does a small cache or sparse routing forget? Associative recall, after arXiv 2312.04927.
# The pairs fill the first half of each sequence, so the block-local control never sees them.
base: recall
arms:
  mha: mha
  gqa: gqa
  mqa: mqa
  mla: mla
  mfa-16: [mfa, {model.attention_args.width: 16}]
  mfa-8: [mfa, {model.attention_args.width: 8}]
  mfa-4: [mfa, {model.attention_args.width: 4}]
  moba-2: [moba, {model.routing: {block_size: 4, top_k: 2}}]
  moba-3: [moba, {model.routing: {block_size: 4, top_k: 3}}]
  moba-5: [moba, {model.routing: {block_size: 4, top_k: 5}}]
baseline: mha
control: 16
starved: 2
metric: val/accuracy

figures:
  accuracy:
    - {kind: curves, y: val/accuracy, title: Learning to recall}
    - kind: points
      title: Against the cache
      y: val/accuracy
      log: x
      arms: [mha, gqa, mqa, mla, mfa-16, mfa-8, mfa-4, starved-cache]
      levels: [block-local]
    - kind: points
      title: Against what routing reads
      x: attended_share
      y: val/accuracy
      arms: [mha, moba-2, moba-3, moba-5]
      levels: [block-local]

scales:
  cpu:
    base:
      model: {compile: false}
      trainer: {max_steps: 1200, accelerator: cpu}

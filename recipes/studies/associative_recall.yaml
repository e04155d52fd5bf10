# What does a small cache or sparse routing forget? Associative recall, after arXiv 2312.04927.
# The pairs fill the first half of each sequence, so the block-local control never sees them.
base: recall-64
arms:
  mha: mha
  mqa: mqa
  mla: mla
  mfa-8: [mfa, {model.attention_args.width: 8}]
  window-64: {model.window: 64}
  window-128: {model.window: 128}
  gdn: gdn
  gdn-32: [gdn, {model.head_dim: 32}]
  kda: kda
  gdn-hybrid: {model.layers: [gdn, mqa]}
  moba: {model.routing: {block_size: 8, top_k: 4}}
  msa: [msa, {model.routing: {block_size: 8, top_k: 4}}]
  dsa: [dsa, {model.routing.top_k: 28}]
baseline: mha
axes: [model.head_dim]
match: parameters
control: 128
starved: 2
metric: val/accuracy
smallest_difference: 0.05

figures:
  accuracy:
    - kind: points
      title: Against the state
      y: val/accuracy
      log: x
      arms: [mha, mqa, mla, mfa-8, window-64, window-128, gdn, gdn-32, kda, gdn-hybrid, starved-cache]
      levels: [block-local]
    - kind: points
      title: Against what routing reads
      x: attended_share
      y: val/accuracy
      arms: [mha, moba, msa, dsa, window-64]
      levels: [block-local]
    - {kind: curves, y: val/accuracy, title: Learning to recall}

scales:
  cpu:
    base:
      model: {compile: false}
      trainer: {max_steps: 900, accelerator: cpu}
    max_runs: 118

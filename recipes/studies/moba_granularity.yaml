# How fine should MoBA's blocks be, at 75% sparsity? After arXiv 2502.13189, figure 4.
# Each arm reads a quarter of the blocks. The scales give the blocks' sizes.
arms:
  full: mha
  2-of-8: [moba, {model.routing.top_k: 2}]
  4-of-16: [moba, {model.routing.top_k: 4}]
  8-of-32: [moba, {model.routing.top_k: 8}]
  16-of-64: [moba, {model.routing.top_k: 16}]
  32-of-128: [moba, {model.routing.top_k: 32}]
baseline: full

figures:
  granularity:
    - &measured
      kind: points
      title: Measured
      x: model.routing.top_k
      xlabel: Blocks read, of four times as many
      log: x
      join: true
      levels: [full]
      arms: [2-of-8, 4-of-16, 8-of-32, 16-of-64, 32-of-128]
    - {<<: *measured, y: attended_share, title: What each arm really reads}
    - kind: published
      source: arXiv 2502.13189, figure 4
      title: 1.5B parameters at 32K; read off the plot
      xlabel: Blocks read, of four times as many
      log: x
      values:
        moba: {2: 2.258, 4: 2.243, 8: 2.240, 16: 2.243, 32: 2.241}
        full: 2.242

scales:
  cpu:
    base:
      - muon
      - model: {d_model: 96, n_layers: 2, n_heads: 2, conv: 4, compile: false}
        data: {path: stdlib, seq_len: 512, batch_size: 4, eval_tokens: 65536}
        trainer: {max_steps: 1800, val_check_interval: 0.2, accelerator: cpu}
    arms:
      2-of-8: {model.routing.block_size: 64}
      4-of-16: {model.routing.block_size: 32}
      8-of-32: {model.routing.block_size: 16}
      16-of-64: {model.routing.block_size: 8}
      32-of-128: {model.routing.block_size: 4}
    control: 32
    smallest_difference: 0.01
  pretrained:  # routing is switched on in a model that was trained without it
    base:
      model: {init_from: HuggingFaceTB/SmolLM2-135M, attention_args: {kv_heads: 3}}
      data: {seq_len: 2048, batch_size: 1, eval_tokens: 32768}
      trainer: {max_steps: 0}
    arms:
      full: {model.attention: gqa}
      2-of-8: {model.attention: gqa, model.routing.block_size: 256}
      4-of-16: {model.attention: gqa, model.routing.block_size: 128}
      8-of-32: {model.attention: gqa, model.routing.block_size: 64}
      16-of-64: {model.attention: gqa, model.routing.block_size: 32}
      32-of-128: {model.attention: gqa, model.routing.block_size: 16}
    control: 64
  gpu:
    base:
      - 124m
      - data: {seq_len: 8192, batch_size: 64, micro_batch_size: 4}
        trainer: {accelerator: cuda}
    arms:
      2-of-8: {model.routing.block_size: 1024}
      4-of-16: {model.routing.block_size: 512}
      8-of-32: {model.routing.block_size: 256}
      16-of-64: {model.routing.block_size: 128}
      32-of-128: {model.routing.block_size: 64}
    control: 256
  paper:
    base:
      model: {d_model: 2560, n_layers: 20, n_heads: 20, recompute: true}
      data:
        seq_len: 32768
        tokenizer: openai-community/gpt2  # ours, as is all the rest of this base
        batch_size: 32
        micro_batch_size: 1
        eval_tokens: 16777216
      optimizer: {lr: 3e-4, betas: [0.9, 0.95], warmup: 700}
      trainer: {max_steps: 26131, accelerator: cuda, devices: 8, strategy: fsdp2}
    arms:
      2-of-8: {model.routing.block_size: 4096}
      4-of-16: {model.routing.block_size: 2048}
      8-of-32: {model.routing.block_size: 1024}
      16-of-64: {model.routing.block_size: 512}
      32-of-128: {model.routing.block_size: 256}
    control: 1024  # ours
    seeds: 1  # ours

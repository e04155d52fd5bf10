# Where in the sequence does MoBA lose, and does a hybrid recover it? After arXiv 2502.13189.
# MoBA's default is three blocks, each a sixteenth of the context: the paper's 2,048 at 32K.
base: {data.eval_within: document}
arms:
  full: mha
  moba: moba
  last-layers-full: moba
baseline: full

figures:
  positions:
    - {kind: positions, title: Measured}
    - kind: positions
      title: Measured, against full attention
      relative: true
      arms: [full, moba, hybrid, last-layers-full]
    - kind: published
      source: arXiv 2502.13189, figure 5a
      title: 1.5B parameters; three points read off each curve
      xlabel: Position in the sequence
      values:
        full: {0: 2.80, 10000: 1.52, 30000: 1.30}
        moba: {0: 2.80, 10000: 1.52, 30000: 1.36}
        hybrid: {0: 2.80, 10000: 1.52, 30000: 1.31}

scales:
  cpu:
    base:
      - muon
      - model: {d_model: 96, n_layers: 2, n_heads: 2, conv: 4, compile: false}
        data: {path: stdlib, seq_len: 512, batch_size: 4, eval_tokens: 262144}
        trainer: {max_steps: 1800, val_check_interval: 0.5, accelerator: cpu}
    arms:
      last-layers-full: {model.routing.full_layers: [-1]}
      hybrid: [moba, hybrid]
    control: 32
    smallest_difference: 0.01
  pretrained:  # nothing trains, so there is no arm that turns full late in training
    base:
      model: {init_from: HuggingFaceTB/SmolLM2-135M, attention_args: {kv_heads: 3}}
      data: {seq_len: 2048, batch_size: 1, eval_tokens: 49152}
      trainer: {max_steps: 0}
    arms:
      full: {model.attention: gqa}
      moba: {model.attention: gqa}
      last-layers-full: {model.attention: gqa, model.routing.full_layers: [-3, -2, -1]}
    control: 128
    figures:
      positions:
        - {kind: positions, title: Loss by position}
        - {kind: positions, title: Against full attention, relative: true}
  gpu:
    base:
      - 124m
      - data: {seq_len: 8192, batch_size: 64, micro_batch_size: 4}
        trainer: {accelerator: cuda}
    arms:
      last-layers-full: {model.routing.full_layers: [-2, -1]}
      hybrid: [moba, hybrid]
    control: 512
  paper:
    base:
      model: {d_model: 2560, n_layers: 20, n_heads: 20, recompute: true}
      data:
        seq_len: 32768
        tokenizer: openai-community/gpt2  # ours, as is all the rest but the 30B tokens
        batch_size: 32
        micro_batch_size: 1
        eval_tokens: 16777216
      optimizer: {lr: 3e-4, betas: [0.9, 0.95], warmup: 700}
      trainer: {max_steps: 28610, accelerator: cuda, devices: 8, strategy: fsdp2}
    arms:
      last-layers-full: {model.routing.full_layers: [-3, -2, -1]}  # ours
      hybrid: [moba, hybrid]
    control: 2048  # ours
    seeds: 1  # ours

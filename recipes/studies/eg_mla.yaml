# How wide must EG-MLA's gate be, and how many layers can share a cache? After arXiv 2509.16686.
# The gate is looked up by token, so every scale has a subword vocabulary.
base: eg_mla
arms: [mla]
baseline: mla
groups:
  gates: {}
  layers:
    arms:
      group-0: {model.attention_args.layer_group: 0}
      group-2: {model.attention_args.layer_group: 2}
      group-4: {model.attention_args.layer_group: 4}
      group-6: {model.attention_args.layer_group: 6}

figures:
  gate-width:
    - &gates
      kind: points
      title: Measured
      group: gates
      x: model.attention_args.gate_dim
      y: val/perplexity
      xlabel: Gate embedding width
      log: x
      join: true
      levels: [mla]
    - {<<: *gates, y: total_parameters, title: What the tables cost}
    - kind: published
      source: arXiv 2509.16686
      title: 12 layers of 768; read off the plot
      y: val/perplexity
      xlabel: Gate embedding width
      log: x
      values:
        eg_mla: {64: 27.8, 128: 25.0, 256: 22.9, 512: 20.5, 1024: 21.0, 2048: 20.6}
        mla: 27.0
  layer-groups:
    - <<: *gates
      group: layers
      x: model.attention_args.layer_group
      xlabel: Layer group size
      log: ""
    - kind: published
      source: arXiv 2509.16686
      title: Over 1B parameters; read off the plot
      y: val/perplexity
      xlabel: Layer group size
      values:
        eg_mla: {0: 11.55, 2: 11.90, 4: 12.55, 6: 13.50}
        mla: 12.10

scales:
  cpu:  # about 130K and 90K parameters, with narrower gates and ranks than the paper's
    base:
      - muon
      - model: {d_model: 64, n_layers: 2, n_heads: 4, compile: false}
        data: {path: stdlib, tokenizer: "bpe:512", seq_len: 128, batch_size: 16, eval_tokens: 65536}
        trainer: {max_steps: 1000, val_check_interval: 0.25, accelerator: cpu}
    control: 16
    groups:
      gates:
        base: {model.attention_args.kv_rank: 4}
        starved: {model.attention_args: {kv_rank: 2, rope_dim: 2}}
        arms:
          mla: {model.attention_args.kv_rank: 16}
          gate-4: {model.attention_args.gate_dim: 4}
          gate-8: {model.attention_args.gate_dim: 8}
          gate-16: {model.attention_args.gate_dim: 16}
          gate-32: {model.attention_args.gate_dim: 32}
          gate-64: {model.attention_args.gate_dim: 64}
          gate-128: {model.attention_args.gate_dim: 128}
      layers:
        base:
          model: {d_model: 32, n_layers: 6, n_heads: 2, attention_args: {kv_rank: 8, gate_dim: 16}}
          trainer: {max_steps: 700}
        starved:  # only a cache that the layers share can be smaller than group-6's
          [eg_mla, {model.attention_args: {kv_rank: 2, rope_dim: 2, layer_group: 6}}]
        arms:
          mla: {model.attention_args.kv_rank: 16}
  gpu:
    base: [124m, {trainer.accelerator: cuda}]
    control: 64
    starved: 4
    groups:
      gates: &base_model
        base: {model.attention_args: {kv_rank: 64, rope_dim: 64}}  # this rank is ours
        arms:
          mla: {model.attention_args: {kv_rank: 256, rope_dim: 64}}
          gate-64: {model.attention_args.gate_dim: 64}
          gate-128: {model.attention_args.gate_dim: 128}
          gate-256: {model.attention_args.gate_dim: 256}
          gate-512: {model.attention_args.gate_dim: 512}
          gate-1024: {model.attention_args.gate_dim: 1024}
          gate-2048: {model.attention_args.gate_dim: 2048}
      layers:
        base: {model.attention_args: {kv_rank: 128, gate_dim: 256, rope_dim: 64}}
        arms:
          mla: {model.attention_args: {kv_rank: 256, rope_dim: 64}}
  paper:  # 12 layers of 768, and over 1B parameters at 2,048; the rest of both sizes is ours
    base: [124m, {trainer: {accelerator: cuda, devices: 8}}]
    control: 64  # ours
    starved: 4  # ours
    seeds: 1  # ours
    groups:
      gates: *base_model
      layers:
        base: [1.3b, {model.attention_args: {kv_rank: 256, gate_dim: 512}, trainer.strategy: fsdp2}]
        arms:
          mla: {model.attention_args.kv_rank: 512}

# Does MoBA scale like full attention, at every position? After arXiv 2502.13189.
base: {data.eval_within: document}
arms: {full: mha, moba: moba}
baseline: full

figures:
  second-sixteenth:
    - {kind: scaling, sixteenth: 2, dense: true, title: "Measured, at equal size and tokens"}
    - {kind: scaling, sixteenth: 2, title: "Measured, at the compute that each needs"}
    - kind: published
      source: arXiv 2502.13189
      title: Positions 2K to 4K of 32K
      laws: {full: [2.411, 0.083], moba: [2.415, 0.084]}
  last-sixteenth:
    - {kind: scaling, sixteenth: 16, dense: true, title: "Measured, at equal size and tokens"}
    - {kind: scaling, sixteenth: 16, title: "Measured, at the compute that each needs"}
    - kind: published
      source: arXiv 2502.13189
      title: Positions 30K to 32K
      laws: {full: [1.464, 0.097], moba: [1.546, 0.108]}
  overall:
    - {kind: scaling, dense: true, title: "Measured, at equal size and tokens"}
    - {kind: scaling, title: "Measured, at the compute that each needs"}
    - kind: published
      source: arXiv 2502.13189
      title: All positions of 8K
      laws: {full: [2.622, 0.063], moba: [2.625, 0.063]}

scales:
  cpu:  # 15 tokens for each parameter
    base:
      - muon
      - model: {head_dim: 16, compile: false}
        data: {path: stdlib, seq_len: 256, batch_size: 8, eval_tokens: 131072}
        trainer: {val_check_interval: 0.25, accelerator: cpu}
    control: 16
    conditions:
      33k: {base: {model: {d_model: 32, n_layers: 2, n_heads: 2}, trainer.max_steps: 250}}
      68k: {base: {model: {d_model: 48, n_layers: 2, n_heads: 3}, trainer.max_steps: 500}}
      114k: {base: {model: {d_model: 64, n_layers: 2, n_heads: 4}, trainer.max_steps: 840}}
      163k: {base: {model: {d_model: 64, n_layers: 3, n_heads: 4}, trainer.max_steps: 1200}}
      253k: {base: {model: {d_model: 80, n_layers: 3, n_heads: 5}, trainer.max_steps: 1860}}
  gpu:  # 20 tokens for each parameter
    base:
      - 124m
      - data: {seq_len: 8192, batch_size: 64, micro_batch_size: 4}
        trainer: {accelerator: cuda}
    control: 512
    conditions:
      30m: {base: {model: {d_model: 384, n_layers: 6, n_heads: 6}, trainer.max_steps: 1150}}
      51m: {base: {model: {d_model: 512, n_layers: 8, n_heads: 8}, trainer.max_steps: 1950}}
      81m: {base: {model: {d_model: 640, n_layers: 10, n_heads: 10}, trainer.max_steps: 3100}}
      124m: {base: {model: {d_model: 768, n_layers: 12, n_heads: 12}, trainer.max_steps: 4700}}
      180m: {base: {model: {d_model: 896, n_layers: 14, n_heads: 14}, trainer.max_steps: 6900}}
  paper: &paper  # at 32K, as for the laws by position
    base: &base
      model: {recompute: true}
      data:
        seq_len: 32768
        tokenizer: openai-community/gpt2  # ours, as is all the rest of this base
        batch_size: 32
        micro_batch_size: 1
        eval_tokens: 16777216
      optimizer: {lr: 3e-4, betas: [0.9, 0.95], warmup: 700}
      trainer: {accelerator: cuda, devices: 8, strategy: fsdp2}
    arms:
      moba: {model.routing: {block_size: 512, top_k: 3}}
    control: 512  # ours
    seeds: 1  # ours
    conditions:  # the paper's shapes, tokens and names; our counts include a 50,304-row embedding
      545m: {base: {model: {d_model: 1792, n_layers: 14, n_heads: 14}, trainer.max_steps: 10300}}
      822m: {base: {model: {d_model: 2048, n_layers: 16, n_heads: 16}, trainer.max_steps: 14591}}
      1.1b: {base: {model: {d_model: 2304, n_layers: 18, n_heads: 18}, trainer.max_steps: 19646}}
      1.5b: {base: {model: {d_model: 2560, n_layers: 20, n_heads: 20}, trainer.max_steps: 26131}}
      2.1b: {base: {model: {d_model: 2816, n_layers: 22, n_heads: 22}, trainer.max_steps: 35191}}
  paper-8k:  # as for the overall law
    <<: *paper
    base: [*base, {data: {seq_len: 8192, batch_size: 128, micro_batch_size: 4}}]

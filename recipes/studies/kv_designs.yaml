# Which way of shrinking the cache costs the least loss? After MLRA, arXiv 2603.02188.
arms: [mha, mqa, gqa, mla, mfa, tpa, gla2, gla4, gta, mlra2, mlra4]
baseline: mha

figures:
  training:
    - {kind: curves, y: train/loss, skip: 0.15}
    - {kind: curves, y: val/loss, skip: 0.3}
  cost:
    - {kind: curves, x: flops, skip: 0.3}
    - {kind: curves, x: seconds, skip: 0.3}
  cache:
    - {kind: points, x: cache_bytes, y: val/loss, log: x, front: true, title: Measured}
    - {kind: differences, title: "Measured, over paired seeds"}
    - kind: published
      source: arXiv 2603.02188
      title: 2.9B parameters, 98.3B tokens
      ylabel: Mean perplexity over seven corpora
      values:
        perplexity:
          {mlra4: 13.672, mla: 13.727, gla2: 13.779, mlra2: 13.804, gla4: 13.815, mha: 13.860,
           gta: 13.972, tpa: 13.985, gqa: 14.139, mqa: 14.306, mfa: 14.315}

scales:
  cpu:
    base:
      - muon
      - model: {d_model: 96, n_layers: 2, n_heads: 8, compile: false}
        data: {path: stdlib, seq_len: 128, batch_size: 16, eval_tokens: 65536}
        trainer: {max_steps: 1800, val_check_interval: 0.2, accelerator: cpu}
    control: 16
    starved: 4  # a third of MQA's width
    conditions:  # without conv, much of a difference is how fast a design finds the last few bytes
      plain: {}
      conv: {base: {model.conv: 4}}
  gpu:
    base: [124m, {trainer.accelerator: cuda}]
    control: 64
    starved: 16
  paper:
    base: [2.9b, {trainer: {accelerator: cuda, devices: 8}}]  # the devices are ours
    control: 128  # ours
    starved: 32  # ours
    seeds: 1  # ours

model: {attention: gqa, d_model: 8, n_layers: 2, n_heads: 4, ffn_dim: 8}
data: {path: squares.txt, seq_len: 16, batch_size: 4, cache_dir: cache}
trainer: {max_steps: 12, val_check_interval: 4, log_every_n_steps: 4, precision: 32-true, accelerator: cpu}

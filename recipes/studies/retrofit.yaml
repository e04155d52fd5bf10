# Which designs can stand in for a trained model's attention, for their cache and their reads?
# No arm trains. Each is a conversion of SmolLM2-135M, fitted on data.path and scored on other text.
base:
  model: {init_from: HuggingFaceTB/SmolLM2-135M}
  trainer: {max_steps: 0}
arms:
  original: {convert: {tokens: null, step_tokens: null}}  # so that the block-local control is not fitted
baseline: original

groups:
  cache:  # the original caches 384 numbers for each token and layer
    starved: 16
    arms:
      mqa: mqa
      mla-288: [mla, {model.attention_args.kv_rank: 256}]
      mla-192: [mla, {model.attention_args.kv_rank: 160}]
      mla-96: [mla, {model.attention_args.kv_rank: 64}]
      mlra4-192: [mlra4, {model.attention_args.kv_rank: 160}]
      window-sink: {model.sink: true}
      gdn-hybrid: [gdn, {convert.keep_layers: 8}]
  reads:  # each reads about 22% of the causal pairs
    arms:
      moba: {model.routing.router: moba}
      msa: msa
      dsa: dsa
      window: {model.sink: true}

figures:
  retrofit:
    - {kind: points, group: cache, title: Loss against cache, x: cache_bytes}
    - {kind: points, group: reads, title: Loss against reads, x: attended_share}
  differences:
    - {kind: differences, group: cache, title: Smaller caches}
    - {kind: differences, group: reads, title: Fewer reads}

scales:
  cpu:
    base:
      convert: {tokens: 57344}
      data: {seq_len: 1024, batch_size: 1, eval_tokens: 24576}
      trainer: {accelerator: cpu}
    seeds: 2
    control: 32
    groups:
      cache:
        arms:
          window-sink: {model.window: 256}
      reads:
        arms:
          moba: {model.routing: {block_size: 16, top_k: 8}}
          msa: {model.routing: {block_size: 16, top_k: 8}}
          dsa: {model.routing.top_k: 120}
          window: {model.window: 120}
  gpu:
    base:
      convert: {tokens: 16777216, step_tokens: 32768}
      data: {seq_len: 8192, batch_size: 4, eval_tokens: 1048576}
      trainer: {accelerator: cuda}
    control: 256
    groups:
      cache:
        arms:
          window-sink: {model.window: 2048}
      reads:
        arms:
          moba: {model.routing: {block_size: 128, top_k: 8}}
          msa: {model.routing: {block_size: 128, top_k: 8}}
          dsa: {model.routing.top_k: 960}
          window: {model.window: 960}

# MiniMax's indexer, on any variant that takes routing: three blocks, each a sixteenth of the length.
model:
  routing: {router: msa, block_size: null, top_k: 3}

# DeepSeek Sparse Attention, on any variant that takes routing: an indexer chooses an eighth of the tokens.
model:
  routing: {router: dsa, block_size: null, top_k: null}

# DeepSeek Sparse Attention, on any softmax variant: an indexer chooses an eighth of the tokens.
model:
  routing: {router: dsa, block_size: null, top_k: null}

# MLA that reads the tokens which an indexer chooses, as in DeepSeek-V3.2.
model:
  attention: mla
  routing: {router: dsa, block_size: null, top_k: null}

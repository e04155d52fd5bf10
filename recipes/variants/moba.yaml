# Mixture of Block Attention: MHA that reads three blocks, each a sixteenth of the length.
model:
  attention: moba
  routing:
    router: moba
    block_size: null
    top_k: 3

# Convert model.init_from to the recipe's design first. These are zoo convert's defaults.
convert:
  tokens: 163840
data:
  seq_len: 1024
  eval_tokens: 32768

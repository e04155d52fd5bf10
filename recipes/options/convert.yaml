# Convert model.init_from to the recipe's design before training, as zoo convert would.
convert:
  tokens: 229376

# Train only the routers of model.init_from, against its full attention.
model:
  routing: {warmup: 1.0}
  trainable: ["*.router.*"]

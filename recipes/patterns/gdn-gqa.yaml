# Three layers of Gated DeltaNet to one of gated GQA, as in Qwen3.5.
model:
  attention: gqa
  routing: null
  layers: [gdn, gdn, gdn, {attention: gqa, output_gate: true, attention_args: {qk_norm: true}}]

model: base
output: study
inputs: papers
arms:
- aware
build:
  pairs: 8
  row_tokens: 512
  heldout_pairs: 4
train:
  steps: 2
  batch_rows: 1
  lr: 0.01
  log_to: []
eval:
  tasks:
  - heldout_pairs
  - pair_probes
  limit: 4
workers: 1

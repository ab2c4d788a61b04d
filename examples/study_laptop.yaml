# A study on real papers that two CPU cores can finish: SmolLM2-135M learns from titles which papers cite each
# other. Point `inputs` at your own PubMed files. docs/evidence.md has its results.
model: HuggingFaceTB/SmolLM2-135M
output: runs/study-laptop
inputs: data/pubmed
arms: [aware, unaware]

build:
  pairs: 5000
  template: {paper: "{title}"}
  row_tokens: 1024
  heldout_pairs: 600

train:
  batch_rows: 1
  lr: 4e-4
  label_weight: 30
  precision: bf16  # fp32 is faster on a processor without BF16 instructions
  save_every: 0
  label_trials: 0
  keep_checkpoints: 1

eval:
  tasks: [pair_probes]
  limits: {pair_probes: 400}
  batch_tokens: 1024

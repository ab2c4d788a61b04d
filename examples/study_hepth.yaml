# A study on real abstracts that two CPU cores can finish: SmolLM2-135M reads the physics papers of arXiv's
# hep-th from before 2002, and ranks the references of later ones. docs/evidence.md has the data and results.
model: HuggingFaceTB/SmolLM2-135M
output: runs/hepth
inputs: data/hepth/papers.jsonl.gz
citations: data/hepth/citations.csv.gz
arms: [unaware, aware, partners]

build:
  tokens: 250k
  row_tokens: 1024
  heldout_from_year: 2002
  papers: {max_words: 32}
  template: {paper: "{title}. {abstract}", linked: Cited, unlinked: Unrelated}

train:
  batch_rows: 1
  lr: 2e-4
  label_weight: 100
  precision: fp32  # bf16 is faster on a processor with BF16 instructions, and so is bfloat16 below
  compile: true
  save_every: 50
  keep_checkpoints: 1
  heldout_every: 0
  label_trials: 0

eval:
  tasks: [ranking, pair_probes]
  limits: {ranking: 100, pair_probes: 100}
  dtype: float32

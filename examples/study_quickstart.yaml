# The method at work in a generated world, in under two minutes of one core and with no download.
# "X inhibits P" cites "P activates Q", which cites "Q causes D". The test asks what X treats, which no paper
# says, so only a model that follows citations can answer. docs/evidence.md explains the world.
model: untrained
output: runs/quickstart
planted: {chains: 80, chain_papers: 3}
curve: [0.25, 0.5, 0.75]

# unaware reads the same papers one at a time, and shuffled reads pairs in which every citation is wrong.
arms: [unaware, aware, shuffled]
custom_arms:
  shuffled: {planted: {wrong: 1}}

build:
  pairs: 13000
  repeats: true
  row_tokens: 128
  heldout_pairs: 0

train:
  steps: 550
  batch_rows: 6
  micro_rows: 6
  lr: 5e-3
  adam_eps: 3e-4
  save_every: 0
  log_to: []

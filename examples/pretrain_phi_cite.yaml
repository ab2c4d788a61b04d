# The aware arm of the paper's study, on Phi-3.5-mini-instruct. The paper gives no optimizer settings,
# so these are ours. docs/training.md explains each key.
model: microsoft/Phi-3.5-mini-instruct
data: data/phi
arm: aware
output: runs/phi-aware

epochs: 1
lr: 2e-5
schedule: cosine
warmup_share: 0.03

save_every: 100
heldout_every: 100

# The aware arm of the paper's study, on Llama-3.2-3B-Instruct. The paper gives no optimizer settings,
# so these are ours. docs/training.md explains each key.
model: meta-llama/Llama-3.2-3B-Instruct
data: data/llama
arm: aware
output: runs/llama-aware

epochs: 1
lr: 2e-5
schedule: cosine
warmup_share: 0.03

save_every: 100
heldout_every: 100

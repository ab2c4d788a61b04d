tasks:
- heldout_pairs
- pair_probes
text: []
task_data: null
probes: study/datasets/paper-57aa9f528f
unread_by:
- base
- study/datasets/paper-57aa9f528f
limit: 4
limits:
  paper: null
  medhop: null
  heldout_pairs: null
  two_hop: null
  pair_probes: null
seed: 0
fewshot: 3
chat_template: false
chat_template_from: null
batch_size: null
batch_tokens: null
dtype: auto
add_bos_token: null

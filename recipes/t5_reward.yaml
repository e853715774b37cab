# A T5 reward model, from pairs of answers. It downloads 240 MB and needs no GPU.
#   trainer launch recipes/t5_reward.yaml
#   trainer launch recipes/t5_reward.yaml --fresh --nproc 2 backends.pytorch.tensor_parallel=2
task: reward

model:
  path: google-t5/t5-small

data:
  train: ${SHIPPED_RECIPES}/data/pairs.jsonl
  split: "80,20"
  seq_len: 64

train: {epochs: 4, global_batch: 4, micro_batch: 4}
optimizer: {lr: 3e-4}
eval: {at_start: true}

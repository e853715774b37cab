# A T5 reward model in bf16 with tensor parallelism, one pair to a row. For 8 GPUs; not yet run on GPUs.
#   trainer launch recipes/t5_reward_3b.yaml data.train=YOURS.jsonl
task: reward

model:
  path: google/flan-t5-xl

data:
  train: ${SHIPPED_RECIPES}/data/pairs.jsonl   # or hf:NAME:train, with data.transform to filter and map its rows
  split: "90,10"
  seq_len: 512
  too_long: truncate

train: {epochs: 1, global_batch: 64, micro_batch: 8, precision: bf16}
optimizer: {lr: 1e-5, clip_norm: 1.0}
schedule: {name: constant, warmup: 0}
eval: {every: 100}
backends:
  pytorch: {tensor_parallel: 4}

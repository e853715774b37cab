# A T5 reward model, from pairs of answers with soft labels. It downloads 240 MB and needs no GPU.
#   trainer launch recipes/t5_reward.yaml
#   trainer launch recipes/t5_reward.yaml --fresh --nproc 4 backends.pytorch.tensor_parallel=2
task: reward

model:
  path: google-t5/t5-small
  config: {dropout_rate: 0}

data:
  train: ${SHIPPED_RECIPES}/data/reading_pairs.jsonl
  valid: ${SHIPPED_RECIPES}/data/reading_pairs_valid.jsonl   # the last 400 training rows, which the run then holds out
  seq_len: 64
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

train: {epochs: 1, global_batch: 32, micro_batch: 16}
optimizer: {lr: 1.5e-3, weight_decay: 0.1}
eval: {max_samples: 400}

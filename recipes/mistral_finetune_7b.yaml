# Every weight of Mistral 7B, on short prompts and responses, one to a row. For 8 GPUs; not yet run on GPUs.
#   trainer launch recipes/mistral_finetune_7b.yaml data.train=YOURS.jsonl
task: sft

model:
  path: mistralai/Mistral-7B-v0.1

data:
  train: ${SHIPPED_RECIPES}/data/word_problems.jsonl
  seq_len: 32   # raise it to fit your examples
  too_long: truncate
  pack: false

train: {epochs: 3, global_batch: 2, micro_batch: 2}
optimizer: {name: adam, lr: 1e-5, betas: [0.9, 0.999], weight_decay: 0, clip_norm: null}
schedule: {name: constant, warmup: 0}
backends:
  pytorch: {strategy: fsdp, tensor_parallel: 4}

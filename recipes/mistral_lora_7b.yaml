# The settings of mistral-finetune's 7B example. For 8 GPUs of 80 GB; not yet run on GPUs.
#   trainer launch recipes/mistral_lora_7b.yaml model.path=FOLDER data.train=TRAIN.jsonl data.valid=EVAL.jsonl
task: sft
seed: 0

model:
  path: models/mistral-7B-v0.3   # Mistral's own folder, with params.json and tokenizer.model.v3
  lora: {rank: 64, alpha: 128}
  activation_checkpointing: true

data:
  train: ${SHIPPED_RECIPES}/data/chats.jsonl   # or [{path: chats.jsonl, weight: 3}, {path: text.jsonl, weight: 1}]
  seq_len: 32768
  too_long: truncate

train: {steps: 300, global_batch: 8, micro_batch: 1, precision: bf16}
optimizer: {lr: 6e-5, weight_decay: 0.1}
schedule: {name: one_cycle, warmup: 5%}
eval: {every: 100}
checkpoint: {every: 100}
backends:
  pytorch: {strategy: fsdp}

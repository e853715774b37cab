# LoRA on packed chats, as in mistral-finetune, but with a small model. It downloads 270 MB and needs no GPU.
#   trainer launch recipes/mistral_lora.yaml
#   trainer export runs/mistral_lora --merge --output merged
task: sft
seed: 0

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}

data:
  train: ${SHIPPED_RECIPES}/data/chats.jsonl
  split: "80,20"
  seq_len: 128
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

train: {steps: 10, global_batch: 2, micro_batch: 2}
optimizer: {lr: 1e-3}
schedule: {name: one_cycle, warmup: 20%}

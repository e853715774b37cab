# Direct preference optimisation of a small chat model, with LoRA. It downloads 270 MB and needs no GPU.
#   trainer launch recipes/dpo.yaml
task: dpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}   # null trains every weight, and keeps a frozen copy as the reference model

data:
  train: ${SHIPPED_RECIPES}/data/pairs.jsonl
  prompt_template: chat
  split: "80,20"
  seq_len: 128
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

tasks:
  dpo: {beta: 0.1}

train: {epochs: 2, global_batch: 4, micro_batch: 4}
optimizer: {lr: 2e-4}

# KTO of a small chat model on single rated answers, with LoRA. It downloads 270 MB and needs no GPU.
#   trainer launch recipes/kto.yaml
task: kto

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}   # null trains every weight, and keeps a frozen copy as the reference model

data:
  train: ${SHIPPED_RECIPES}/data/ratings.jsonl
  prompt_template: chat
  split: "75,25"
  seq_len: 128
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

tasks:
  kto: {beta: 0.1, group: 4}

train: {epochs: 2, global_batch: 2, micro_batch: 1}   # both batch sizes count groups of examples
optimizer: {lr: 2e-4}

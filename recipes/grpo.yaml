# Reinforcement learning on checkable answers: a small model learns to name the largest of three digits, from rewards
# alone. It downloads 270 MB and needs no GPU.
#   trainer launch recipes/grpo.yaml
task: grpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}   # null trains every weight

data:
  train: ${SHIPPED_RECIPES}/data/largest_digit.jsonl
  valid: ${SHIPPED_RECIPES}/data/largest_digit_valid.jsonl   # sets of digits that training never sees, in any order
  seq_len: 32
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

tasks:
  grpo:
    rewards: ["${SHIPPED_RECIPES}/rewards.py:first_number"]
    group: 8
    max_new_tokens: 2

train: {steps: 20, global_batch: 8, micro_batch: 32}   # 8 prompts per step, and 32 answers per forward pass
optimizer: {lr: 5e-4, weight_decay: 0}
schedule: {name: linear, warmup: 2}
eval: {every: 5}

# Reinforcement learning with a tool. Each box of a locker holds a random digit, and the model is asked for one of them.
# From rewards alone, it learns to look instead of guessing. It needs no download and no GPU.
#   trainer launch recipes/agent_warm_up.yaml
#   trainer launch recipes/agent.yaml
task: grpo

model:
  path: runs/agent_warm_up/model

data:
  train: ${SHIPPED_RECIPES}/data/lockers.jsonl
  split: "5,1"
  seq_len: 512

tasks:
  grpo:
    environment: ${SHIPPED_RECIPES}/lockers.py:Locker
    rewards: ${SHIPPED_RECIPES}/lockers.py:correct
    group: 8
    max_turns: 2
    max_new_tokens: 70

train: {steps: 40, global_batch: 8, micro_batch: 64}
optimizer: {lr: 1e-3}
eval: {every: 20, max_samples: 200}

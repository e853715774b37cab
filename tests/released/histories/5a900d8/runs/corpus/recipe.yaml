task: pretrain
env: pytorch
device: auto
run_dir: runs/corpus
seed: 7
plugins: []
model:
  path: base
  config: {}
  tokenizer: bytes
  trust_remote_code: false
  freeze: []
  load_at_once: 2
  activation_checkpointing: false
  lora: null
  chat_template: null
  add_tokens: []
data:
  pack: true
  too_long: truncate
  max_prompt_len: null
  max_answer_len: null
  prompt_template: null
  transform: null
  train: text.jsonl
  valid: null
  split: 80,20
  split_rounding: flagai
  seq_len: 8
  separate_documents: false
  check_tokenizer: true
  text_unit: file
  fields: {}
  format: null
  encoding: null
  separator: null
  header_line: null
  quotes: true
  skip_bad: false
train:
  steps: 8
  epochs: null
  tokens: null
  global_batch: 3
  micro_batch: 2
  precision: fp32
  loss_scale: 1024.0
  loss_scale_window: 1000
  compile: auto
  skip_steps: []
  max_bad_steps: 10
  hang_timeout: 30m
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip_norm: 1.0
  clip_value: null
  args: {}
  groups: []
schedule:
  name: cosine
  warmup: 3%
  min_lr: 10%
  decay: 10%
eval:
  every: 2
  max_samples: 40
  at_start: false
checkpoint:
  every: 500
  every_minutes: null
  keep: 1
  keep_every: null
  keep_best: false
  snapshot_every: null
log:
  every: 1
  profile_steps: []
backends: {}
tasks: {}
observers:
  tensorboard: false

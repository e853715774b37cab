task: pretrain
env: pytorch
device: auto
run_dir: runs/phases
seed: 7
plugins:
- steep.py
model:
  path: base
  revision: null
  config: {}
  init:
    scale_outputs: false
    mup_base_width: null
  tokenizer: bytes
  trust_remote_code: false
  freeze: []
  attention: null
  load_at_once: 2
  activation_checkpointing: false
  lora: null
  quantize: null
  chat_template: null
  add_tokens: []
  build_version: 2
data:
  pack: auto
  too_long: truncate
  max_prompt_len: null
  max_answer_len: null
  prompt_template: null
  train_on_prompt: false
  template_args: {}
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
  row_version: 3
train:
  steps: 24
  epochs: null
  tokens: null
  global_batch: 3
  micro_batch: 2
  exact: false
  precision: fp32
  loss_scale: 1024.0
  loss_scale_window: 1000
  compile: auto
  z_loss: 0.0
  balance_loss: 0.0
  skip_steps: []
  spikes:
    sigma: 20.0
    window: 8
    roll_back: true
    patience: 2
  max_bad_steps: 10
  hang_timeout: 30m
phases:
- after: 10%
  train:
    global_batch: 4
    micro_batch: null
  data: {}
- after: 20
  train:
    global_batch: null
    micro_batch: null
  data:
    train: annealing.jsonl
optimizer:
  name: adamw
  lr: 0.02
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
  decay_shape: linear
eval:
  every: 2
  patience: null
  max_samples: 40
  at_start: false
  generate: null
  benchmarks: []
  benchmark_every: null
checkpoint:
  every: 4
  every_minutes: null
  keep: 3
  keep_every: null
  keep_best: false
  ship: last
  precision: fp32
  snapshot_every: null
log:
  every: 1
  layers: false
  profile_steps: []
backends: {}
tasks: {}
observers:
  tensorboard: false

task: sft
env: pytorch
device: auto
run_dir: runs/smolvlm
seed: 2023
plugins: []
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
  lora:
    rank: 2
    alpha: 32.0
    rslora: false
    dora: false
    dropout: 0.0
    targets:
    - all-linear
    train_in_full: []
    adapter: null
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
  train: rows.jsonl
  valid: null
  split: '100'
  split_rounding: flagai
  seq_len: 96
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
  steps: 5
  epochs: null
  tokens: null
  global_batch: 2
  micro_batch: 2
  exact: false
  precision: fp32
  loss_scale: 1024.0
  loss_scale_window: 1000
  compile: auto
  z_loss: 0.0
  balance_loss: 0.0
  skip_steps: []
  spikes: null
  max_bad_steps: 10
  hang_timeout: 30m
phases: []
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
  decay_shape: linear
eval:
  every: 500
  patience: null
  max_samples: 1024
  at_start: false
  generate: null
  benchmarks: []
  benchmark_every: null
checkpoint:
  every: 500
  every_minutes: null
  keep: 1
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

# Direct preference optimisation of every weight of a 7B chat model. For 8 GPUs; not yet run on GPUs.
task: dpo

model:
  path: HuggingFaceH4/mistral-7b-sft-beta
  activation_checkpointing: true

data:
  train: hf:HuggingFaceH4/ultrafeedback_binarized:train_prefs
  valid: hf:HuggingFaceH4/ultrafeedback_binarized:test_prefs
  seq_len: 1024
  too_long: truncate
  max_prompt_len: 512

tasks:
  dpo: {beta: 0.1}

train: {epochs: 1, global_batch: 64, micro_batch: 2, precision: bf16}
optimizer: {lr: 5e-7, weight_decay: 0}
schedule: {name: cosine, warmup: 10%, min_lr: 0}
eval: {every: 100}
backends:
  pytorch: {strategy: fsdp}

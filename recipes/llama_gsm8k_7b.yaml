# Llama 2 7B on GSM8K, one example to a row. For 8 GPUs; not yet run on GPUs.
task: sft
seed: 3407

model:
  path: meta-llama/Llama-2-7b-hf
  activation_checkpointing: true

data:
  train: hf:openai/gsm8k:main:train
  valid: hf:openai/gsm8k:main:test
  fields: {prompt: question, response: answer}
  prompt_template: "Question: {prompt}\nAnswer: "
  seq_len: 640
  too_long: truncate
  pack: false

train: {epochs: 7, global_batch: 48, micro_batch: 6}
optimizer: {lr: 5e-5, betas: [0.9, 0.999], weight_decay: 1e-4, clip_norm: null}
schedule: {name: constant, warmup: 1 epoch}
eval: {max_samples: 1319}
backends:
  pytorch: {strategy: fsdp}

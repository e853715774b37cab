# A tiny Llama learns from the one that llama_pretrain.yaml trains. It needs no download and no GPU.
#   trainer launch recipes/llama_pretrain.yaml
#   trainer launch recipes/distill.yaml
task: distill

model:
  tokenizer: bytes
  config:
    model_type: llama
    hidden_size: 64
    intermediate_size: 176
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 2048

data:
  train: ${PYTHON_STDLIB}/*.py
  split: "90,10"
  seq_len: 128

tasks:
  distill: {teacher: runs/llama_pretrain/model, temperature: 1.0, kl_weight: 0.5}

train: {steps: 400, global_batch: 4, micro_batch: 4}
optimizer: {lr: 3e-3}
schedule: {name: cosine, warmup: 5%}
eval: {every: 100, max_samples: 128}
log: {every: 10}

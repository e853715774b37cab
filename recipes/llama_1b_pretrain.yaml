# A Llama of 1.1B parameters, from scratch, for GPUs. Index a corpus first:
#   trainer index corpus/ --output data/web --tokenizer HuggingFaceTB/SmolLM2-135M
#   trainer launch recipes/llama_1b_pretrain.yaml --env bmtrain
extends: llama_pretrain.yaml

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  config:
    hidden_size: 2048
    intermediate_size: 5632
    num_hidden_layers: 22
    num_attention_heads: 32
    num_key_value_heads: 4
    tie_word_embeddings: true

data:
  train: data/web
  split: "998,1,1"
  seq_len: 2048

train:
  tokens: 22B
  global_batch: 256
  micro_batch: 4
  precision: auto

optimizer: {lr: 4e-4}
schedule: {warmup: 2000}
eval: {every: 1000, max_samples: 1024}
checkpoint: {every: 1000, every_minutes: 30}

# A small Llama, from scratch, on text that every machine has. It needs no download and no GPU.
#   trainer launch recipes/llama_pretrain.yaml --env bmtrain
task: pretrain

model:
  tokenizer: bytes
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 2048

data:
  train: ${PYTHON_STDLIB}/*.py   # raw files are indexed on first use; or name a prefix from `trainer index`
  split: "90,10"
  seq_len: 128

train:
  steps: 400
  global_batch: 16
  micro_batch: 8
  precision: fp16

# With no `optimizer` section the learning rate is chosen from the model's width, and here it is 1.7e-3.

schedule:
  name: cosine
  warmup: 5%

eval: {every: 100, max_samples: 128}
checkpoint: {every: 200}
log: {every: 10}

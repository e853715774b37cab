task: pretrain
data: {train: [{path: web, weight: 1}, {path: code, weight: 1}], seq_len: 16}
train: {steps: 12, global_batch: 4}
model:
  tokenizer: bytes
  chat_template: plain
  config: {model_type: llama, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2,
           tie_word_embeddings: true}
optimizer: {lr: 1e-2}
checkpoint: {keep: 1}
observers: {tensorboard: false}

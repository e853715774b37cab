# Trains every weight of a tiny Mistral on chats. It needs no download and no GPU.
#   trainer launch recipes/mistral_finetune.yaml
# To start from trained weights, add model.path=NAME.
task: sft

model:
  tokenizer: bytes
  chat_template: plain   # remove this for a model with a template of its own
  config:
    model_type: mistral
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2

data:
  train: ${SHIPPED_RECIPES}/data/chats.jsonl
  split: "80,20"
  seq_len: 256
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

train: {epochs: 10, global_batch: 2, micro_batch: 2}
optimizer: {name: adam, lr: 2e-3, weight_decay: 0}
schedule: {name: constant, warmup: 0}
eval: {at_start: true}

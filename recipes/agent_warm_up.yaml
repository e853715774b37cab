# The first stage of agent.yaml. A tiny model learns from scratch to call a tool and to report its result. Most of
# its examples guess the answer without a call.
#   trainer launch recipes/agent_warm_up.yaml
task: sft

model:
  tokenizer: bytes
  chat_template: plain
  config:
    model_type: llama
    hidden_size: 64
    intermediate_size: 176
    num_hidden_layers: 2
    num_attention_heads: 4
    max_position_embeddings: 512
    initializer_range: 0.1

data:
  train: ${SHIPPED_RECIPES}/data/lockers.jsonl
  transform: ${SHIPPED_RECIPES}/lockers.py:warm_up_chat
  split: "5,1"
  seq_len: 512
  pack: false

train: {steps: 600, global_batch: 8, micro_batch: 8}
optimizer: {name: muon, lr: 5e-3}

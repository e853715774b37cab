# Pretrain a language model on plain text, from scratch or from a published model.
# Start it with `trainer launch pretrain.yaml`. Any key can also be set on that command line, as in optimizer.lr=1e-4.
task: pretrain

model:
  # `bytes` needs no download. For real work, name a model on the hub whose tokenizer you want.
  tokenizer: bytes
  # A transformers config for a new model. To continue pretraining a published one, give `path` in place of both keys.
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 2048
  # activation_checkpointing: true    # saves memory, and takes longer

data:
  # Text, JSONL, CSV or Parquet files, as a file, a folder or a glob; or a dataset that `trainer index` wrote.
  # Each text file is one document, and so is each row:
  #   {"text": "It was a bright cold day in April."}
  train: ${PYTHON_STDLIB}/*.py
  split: "90,10"                      # hold out 10% of the documents for validation
  # valid: valid.jsonl                # or give validation data, and remove `split`
  seq_len: 128                        # the tokens in one training sequence
  # text_unit: paragraph              # split text files into documents by `paragraph` or by `line`
  # fields: {text: content}           # if your column has another name

train:
  steps: 300                          # or give `epochs`, or `tokens` as in 2B
  global_batch: 16                    # sequences in one step, over all devices
  micro_batch: 8                      # sequences in one forward pass; lower it if memory runs out

eval:
  every: 100                          # steps between validations
  max_samples: 128                    # the most sequences in one validation

log:
  every: 10                           # steps between printed lines

# The default learning rate suits the model's size, and the run prints it. These keys are optional too.
# optimizer: {lr: 1e-3}
# checkpoint: {every: 100}            # steps between checkpoints
# env: bmtrain                        # the engine: pytorch (the default), bmtrain or deepspeed

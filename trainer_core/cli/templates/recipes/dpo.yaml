# Align a chat model with DPO, on pairs of a better and a worse answer.
# Start it with `trainer launch dpo.yaml`. Any key can also be set on that command line, as in optimizer.lr=1e-4.
task: dpo

model:
  # A model's name on the Hugging Face hub, or a local folder.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}         # remove this line to train every weight
  # activation_checkpointing: true    # saves memory, and takes longer

data:
  # A JSONL, CSV or Parquet file, a folder of them, or a dataset on the hub as hf:NAME:SPLIT.
  # Each row has a prompt, a better answer and a worse one:
  #   {"prompt": "What is the capital of Peru?", "chosen": "It is Lima.", "rejected": "Look it up."}
  train: ${SHIPPED_RECIPES}/data/pairs.jsonl
  split: "90,10"                      # hold out 10% of the rows for validation
  # valid: valid.jsonl                # or give validation data, and remove `split`
  seq_len: 1024                       # the most tokens in one example
  prompt_template: chat               # put each prompt into the model's chat template
  # fields: {prompt: question, chosen: good, rejected: bad}  # if your columns have other names

tasks:
  dpo:
    beta: 0.1                         # a higher value keeps the model closer to the one that it started from
    # loss: ipo                       # sigmoid (the default), ipo, simpo or orpo

train:
  epochs: 2                           # or give `steps`
  # global_batch: 8                   # pairs in one step, over all devices
  # micro_batch: 2                    # pairs in one forward pass; lower it if memory runs out

# The default learning rate suits the task and the model, and the run prints it. These keys are optional too.
# optimizer: {lr: 2e-5}
# eval: {every: 100}                  # steps between validations
# checkpoint: {ship: best}            # keep the step with the lowest validation loss as the model

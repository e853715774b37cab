# Align a chat model with KTO, on single answers that are rated good or bad.
# Start it with `trainer launch kto.yaml`. Any key can also be set on that command line, as in optimizer.lr=1e-4.
task: kto

model:
  # A model's name on the Hugging Face hub, or a local folder.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}         # remove this line to train every weight
  # activation_checkpointing: true    # saves memory, and takes longer

data:
  # A JSONL, CSV or Parquet file, a folder of them, or a dataset on the hub as hf:NAME:SPLIT.
  # Each row has a prompt, an answer, and whether that answer is good. The data needs both kinds:
  #   {"prompt": "What is the capital of Peru?", "completion": "It is Lima.", "label": true}
  train: ${SHIPPED_RECIPES}/data/ratings.jsonl
  split: "90,10"                      # hold out 10% of the rows for validation
  # valid: valid.jsonl                # or give validation data, and remove `split`
  seq_len: 1024                       # the most tokens in one example
  prompt_template: chat               # put each prompt into the model's chat template
  # fields: {prompt: question, label: is_good}  # if your columns have other names

tasks:
  kto:
    beta: 0.1                         # a higher value keeps the model closer to the one that it started from
    # group: 4                        # the examples in a group share one estimate of the KL divergence

train:
  epochs: 2                           # or give `steps`
  # global_batch: 8                   # groups in one step, over all devices
  # micro_batch: 2                    # groups in one forward pass; lower it if memory runs out

# The default learning rate suits the task and the model, and the run prints it. These keys are optional too.
# optimizer: {lr: 1e-4}
# eval: {every: 100}                  # steps between validations
# checkpoint: {ship: best}            # keep the step with the lowest validation loss as the model

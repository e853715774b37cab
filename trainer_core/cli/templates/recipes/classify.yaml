# Train a classifier, which gives each text one label, several labels or a number.
# Afterwards, use it in Python with transformers.pipeline("text-classification", "runs/classify/model").
# Start it with `trainer launch classify.yaml`. Any key can also be set on that command line, as in optimizer.lr=1e-4.
task: classify

model:
  # An encoder or a decoder, as its name on the Hugging Face hub or a local folder. It gets a new output layer.
  path: distilbert/distilbert-base-uncased
  # lora: {rank: 16, alpha: 32}       # train adapters instead of every weight

data:
  # A JSONL, CSV or Parquet file, a folder of them, or a dataset on the hub as hf:NAME:SPLIT.
  # Each row has a text, and a label, a list of labels or a number:
  #   {"text": "It arrived broken.", "label": "negative"}
  train: ${SHIPPED_RECIPES}/data/labelled.jsonl
  split: "90,10"                      # hold out 10% of the rows for validation
  # valid: valid.jsonl                # or give validation data, and remove `split`
  seq_len: 512                        # the most tokens in one text
  # too_long: truncate                # needed if many texts are longer than that
  # fields: {text: review, label: stars}  # if your columns have other names

train:
  epochs: 2                           # or give `steps`
  # global_batch: 8                   # texts in one step, over all devices
  # micro_batch: 2                    # texts in one forward pass; lower it if memory runs out

# The default learning rate suits the task and the model, and the run prints it. These keys are optional too.
# optimizer: {lr: 5e-5}
# eval: {every: 100}                  # steps between validations
# checkpoint: {ship: best}            # keep the step with the lowest validation loss as the model

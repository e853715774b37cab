# More pretraining for a published Llama, with the settings of FlagAI's Llama script. Name your model and data:
#   trainer launch recipes/llama_continued_pretrain.yaml --env bmtrain model.path=models/llama data.train=data/web
extends: llama_pretrain.yaml

model:
  path: models/llama

data:
  train: data/web
  seq_len: 1024

train:
  epochs: 1   # FlagAI's script has no length, and runs until it is stopped
  global_batch: 8   # FlagAI uses one row per device, and this assumes eight devices
  micro_batch: 1

optimizer: {lr: 2e-4, weight_decay: 1e-3}
eval: {every: 5000, max_samples: 1024}
checkpoint: {every: 100}
log: {every: 1}

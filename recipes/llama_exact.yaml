# The small Llama of llama_pretrain.yaml, with dropout, as an exact run: any number of ranks gives the same bits.
#   trainer launch recipes/llama_exact.yaml --env bmtrain --nproc 2
#   trainer replay runs/llama_exact --step 120 --env pytorch
extends: llama_pretrain.yaml

model:
  config: {attention_dropout: 0.1}

train:
  exact: true
  micro_batch: 4    # this affects an exact run's bits; at most global_batch / micro_batch ranks have work

task: pretrain
model: {path: base, tokenizer: bytes}
data: {train: text.jsonl, split: "80,20", seq_len: 8}
train: {steps: 8, global_batch: 3}
checkpoint: {every: 2}
run_dir: s3://runs/bucket
seed: 7
optimizer: {lr: 1e-2}
eval: {every: 2, max_samples: 40}
observers: {tensorboard: false}

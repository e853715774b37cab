task: pretrain
model: {path: base, tokenizer: bytes}
data: {train: text.jsonl, split: "80,20", seq_len: 8}
plugins: [steep.py]
train: {steps: 24, global_batch: 3, spikes: {window: 8, patience: 2, sigma: 20}}
phases: [{after: 10%, train: {global_batch: 4}}, {after: 20, data: {train: annealing.jsonl}}]
checkpoint: {every: 4, keep: 3}
seed: 7
optimizer: {lr: 1e-2}
eval: {every: 2, max_samples: 40}
observers: {tensorboard: false}

task: sft
model: {path: base, tokenizer: bytes, lora: {rank: 2}, quantize: nf4}
data: {train: rows.jsonl, split: "75,25", seq_len: 32}
train: {steps: 8, global_batch: 3}
checkpoint: {keep: 1}
seed: 7
optimizer: {lr: 1e-2}
eval: {every: 2, max_samples: 40}
observers: {tensorboard: false}

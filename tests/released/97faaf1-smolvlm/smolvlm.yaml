task: sft
model: {path: base, tokenizer: bytes, lora: {rank: 2}}
data: {train: rows.jsonl, seq_len: 96}
train: {steps: 5, global_batch: 2}
optimizer: {lr: 1e-2}
checkpoint: {keep: 1}
observers: {tensorboard: false}

task: sft
model: {path: base, quantize: nf4, lora: {rank: 2}}
data: {train: rows.jsonl, seq_len: 48}
train: {steps: 5, global_batch: 2}
optimizer: {lr: 1e-2}
checkpoint: {keep: 1}
observers: {tensorboard: false}

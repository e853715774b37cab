task: kto
model: {path: base, lora: {rank: 2}}
data: {train: ratings.jsonl, seq_len: 48}
train: {epochs: 8}
checkpoint: {keep: 1}
observers: {tensorboard: false}

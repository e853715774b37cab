task: dpo
model: {path: base}
data: {train: pairs.jsonl, seq_len: 16}
tasks: {dpo: {loss: simpo}}
train: {epochs: 2}
checkpoint: {keep: 1}
observers: {tensorboard: false}

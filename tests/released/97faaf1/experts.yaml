task: pretrain
model: {path: base, config: {rope_scaling: {rope_type: linear, factor: 2.0}}}
data: {train: text.jsonl, seq_len: 16}
train: {steps: 8}
optimizer: {name: muon, lr: 3e-2}
checkpoint: {keep: 1}
observers: {tensorboard: false}

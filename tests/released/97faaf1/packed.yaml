task: sft
model: {path: base, chat_template: plain}
data: {train: [{path: rows.jsonl}, {path: chats.jsonl}], seq_len: 48, max_prompt_len: 24}
train: {epochs: 2}
checkpoint: {keep: 1}
observers: {tensorboard: false}

# Teaches a small Llama to answer word problems as GSM8K does. It downloads 270 MB and needs no GPU.
#   trainer launch recipes/llama_gsm8k.yaml
#   trainer eval runs/llama_gsm8k --generate
task: sft

model:
  path: HuggingFaceTB/SmolLM2-135M

data:
  train: ${SHIPPED_RECIPES}/data/word_problems.jsonl   # the real set is hf:openai/gsm8k:main:train
  fields: {prompt: question, response: answer}
  prompt_template: "Question: {prompt}\nAnswer: "
  split: "80,20"
  seq_len: 128
  too_long: truncate   # without this line, the run is refused if over 5% of the rows exceed seq_len

train: {epochs: 3, global_batch: 2, micro_batch: 2}
optimizer: {lr: 1e-4}
schedule: {name: constant, warmup: 1 epoch}

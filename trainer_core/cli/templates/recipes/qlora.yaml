# Fine-tune LoRA adapters on a base model in 4 bits (QLoRA), which takes the least memory.
# Start it with `trainer launch qlora.yaml`. Any key can also be set on that command line, as in optimizer.lr=1e-4.
task: sft

model:
  # A model's name on the Hugging Face hub, or a local folder.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: nf4                       # needs the bitsandbytes package
  lora:
    rank: 16                          # a higher rank can learn more, and takes more memory
    alpha: 32                         # usually twice the rank
    # targets: [q_proj, v_proj]       # by default, every linear layer gets an adapter
  # activation_checkpointing: true    # saves memory, and takes longer

data:
  # A JSONL, CSV or Parquet file, a folder of them, or a dataset on the hub as hf:NAME:SPLIT.
  # Each row is a chat, or a prompt and its response:
  #   {"messages": [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello."}]}
  #   {"prompt": "What is the capital of Peru?", "response": "Lima."}
  train: ${SHIPPED_RECIPES}/data/chats.jsonl
  split: "90,10"                      # hold out 10% of the rows for validation
  # valid: valid.jsonl                # or give validation data, and remove `split`
  seq_len: 1024                       # the most tokens in one example
  prompt_template: chat               # put each prompt into the model's chat template
  # pack: false                       # give each example a sequence of its own
  # fields: {prompt: question, response: answer}  # if your columns have other names

train:
  epochs: 2                           # or give `steps`
  # global_batch: 8                   # sequences in one step, over all devices; each may pack many examples
  # micro_batch: 2                    # sequences in one forward pass; lower it if memory runs out

# The default learning rate suits the task and the model, and the run prints it. These keys are optional too.
# optimizer: {lr: 2e-4}
# eval: {every: 100}                  # steps between validations
# checkpoint: {ship: best}            # keep the step with the lowest validation loss as the model

# Train a model with reinforcement learning (GRPO), from a reward function that scores its answers.
# Start it with `trainer launch grpo.yaml`. Any key can also be set on that command line, as in optimizer.lr=1e-4.
task: grpo

model:
  # A model's name on the Hugging Face hub, or a local folder.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}         # remove this line to train every weight
  # activation_checkpointing: true    # saves memory, and takes longer

data:
  # A JSONL, CSV or Parquet file, a folder of them, or a dataset on the hub as hf:NAME:SPLIT.
  # Each row has a prompt. Its other columns are passed to the reward function:
  #   {"prompt": "The largest of 3, 8 and 5 is ", "answer": "8"}
  train: ${SHIPPED_RECIPES}/data/largest_digit.jsonl
  split: "90,10"                      # hold out 10% of the rows for validation
  # valid: valid.jsonl                # or give validation data, and remove `split`
  seq_len: 1024                       # the most tokens in a prompt and its answer together
  # prompt_template: chat             # put each prompt into the model's chat template
  # fields: {prompt: question}        # if your columns have other names

tasks:
  grpo:
    rewards: [rewards.py:correct]     # edit that function; `math` is built in, for checking final answers
    group: 8                          # answers that are sampled for each prompt, and compared with each other
    # The most tokens in an answer. A number needs 2, and an answer with reasoning needs hundreds.
    max_new_tokens: 2
    # temperature: 1.0
    # beta: 0.04                      # the weight of a KL penalty toward the starting model; by default 0

train:
  steps: 20                           # enough for the sample data; a real task takes hundreds
  # global_batch: 8                   # prompts in one step, over all devices
  micro_batch: 8                      # answers in one forward pass; lower it if memory runs out

# The default learning rate suits the task and the model, and the run prints it. These keys are optional too.
# optimizer: {lr: 2e-4}
# eval: {every: 100}                  # steps between validations
# checkpoint: {ship: best}            # keep the step with the lowest validation loss as the model

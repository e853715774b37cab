"""Print a sample of what a trained model writes: python scripts/sample.py MODEL_DIR [PROMPT]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, logging, set_seed


def main(folder: str, prompt: str = "    def __init__(self") -> None:
    logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    set_seed(0)
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False)
    ids = model.generate(**inputs, max_new_tokens=110, do_sample=True, temperature=0.6, pad_token_id=0)
    print(f"\nA sample from {folder}:\n\n{tokenizer.decode(ids[0])}")


if __name__ == "__main__":
    main(*sys.argv[1:])

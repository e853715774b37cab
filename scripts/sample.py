"""Print a sample of what a trained model writes: python scripts/sample.py MODEL_DIR [PROMPT]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, logging, set_seed


def main(folder: str, prompt: str = "# The ") -> None:
    logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    set_seed(0)
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=False)
    # A model this small can lose itself in indentation.
    spaces = tokenizer(" " * 9, add_special_tokens=False).input_ids
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 8, "bad_words_ids": [spaces]}
    ids = model.generate(**inputs, **sampling, max_new_tokens=120, pad_token_id=0)
    print(f"\nA sample from {folder}:\n\n{tokenizer.decode(ids[0])}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Reads, tokenises, splits and orders the examples of the fine-tuning tasks, such as `sft`, `reward` and `dpo`."""

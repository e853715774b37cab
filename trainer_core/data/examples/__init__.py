"""Separate examples, from a user's rows to training order: what `sft`, `reward` and `dpo` share."""

"""LoRA, and the 4-bit base of QLoRA."""

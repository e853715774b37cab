"""Corpora and fine-tuning examples, as batches."""

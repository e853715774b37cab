"""Turns pretraining corpora and fine-tuning examples into batches."""

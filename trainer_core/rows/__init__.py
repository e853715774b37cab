"""Turns corpora and examples into the rows and batches that tasks train on."""

"""Builds pretraining rows from indexed corpora."""

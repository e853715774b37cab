"""Pretraining rows, cut from indexed corpora."""

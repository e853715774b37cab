"""Building a model without its weights, and finding the weights that it starts from."""

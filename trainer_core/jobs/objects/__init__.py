"""Training a user's own model, dataset, loss and optimizer: a task like any other, made from objects in memory."""

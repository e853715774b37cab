"""What a program asks for: train, evaluate a checkpoint, score pairs. Each job is checked, and then launched."""

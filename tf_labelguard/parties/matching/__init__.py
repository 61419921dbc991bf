"""What the parties settle before a run: who sends which tensors, the examples, and their groups."""

"""A run on each side: its files, its model, its steps, and how it is published."""

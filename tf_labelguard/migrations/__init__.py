"""One-way readers of what earlier releases stored. Nothing else knows those formats."""

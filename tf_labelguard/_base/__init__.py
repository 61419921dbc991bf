"""What every package needs: errors, checks, stored files, IDs, and the private names of Keras."""

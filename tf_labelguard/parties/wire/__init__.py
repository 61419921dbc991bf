"""The messages between the parties, as docs/protocol.md has them, and the two ends of the connection."""

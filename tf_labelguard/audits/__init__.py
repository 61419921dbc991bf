"""The work behind `labelguard audit`. Nothing here is public yet."""

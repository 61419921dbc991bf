"""One party's rows: read once, sorted on disk, and handed out in batches that every party derives alike."""

"""Feature rows that are not a plain float32 table: narrow ones, and those that arrive from the disk in pieces."""

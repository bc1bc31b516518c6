"""Drawing edges across the segments of a stream's store."""

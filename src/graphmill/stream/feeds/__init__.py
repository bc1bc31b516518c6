"""Where slices come from: folders that are labelled by time, or one table with a time column."""

"""Candidates for a source's next links, and the signals that rank them. All is counted, and nothing learned."""

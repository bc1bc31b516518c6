"""From the common tables to findings: who waits for whom, why, and what a fix would save."""

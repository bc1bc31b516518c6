"""The parts of the page. Each takes all the studies, and returns nothing if none has what it shows."""

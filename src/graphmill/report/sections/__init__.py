"""The parts of the page. Each takes all the experiments, and returns nothing if none has what it shows."""

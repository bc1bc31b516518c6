"""Rules of a knowledge graph: finding them, counting them and applying them, with bounded work at hubs."""

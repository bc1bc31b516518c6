"""From a store and a user's flags to a run folder."""

"""Each kind of profile, read into the common tables. `discover` finds the captures; `capture` is their interface."""

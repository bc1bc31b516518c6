"""`kge train` and `kge eval`."""

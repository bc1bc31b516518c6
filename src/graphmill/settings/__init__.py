"""The settings of `gnn train` and `kge train`, and their presets. `--help` reads them, so they import nothing heavy."""

"""DGL-KE's flags, formats and files, translated to and from `graphmill.kge`. The command line is its only surface."""

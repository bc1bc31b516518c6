"""The command line: one thin module a command, whose heavy imports wait until it runs."""

"""Small tools that every layer may use: errors, atomic files, sizes, threads, progress."""

"""What an analysis writes: tables, the terminal's summary and the HTML report."""

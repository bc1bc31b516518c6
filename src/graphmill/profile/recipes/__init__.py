"""The modes of `-m`: each turns the common tables into the files and tables that msprof-analyze writes."""

"""What is asked, and its examples: a store's own labels, a user's file, or an SQL aggregate over a window."""

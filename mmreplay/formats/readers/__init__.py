"""Other projects' datasets: a module for each format."""

"""All that talks to the operating system: files, locks, threads, signals, forks and scratch folders."""

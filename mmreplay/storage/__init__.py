"""A store on disk: its files, its locks, and the protocols that keep it whole."""

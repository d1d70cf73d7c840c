"""Kinds of files that several formats use, read in bounded memory."""

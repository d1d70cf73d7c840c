"""Compressing and decompressing blocks of frames."""

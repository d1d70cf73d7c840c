"""Drop-in replacements for other libraries' buffers. Import the package that is named after the library.

The modules whose names start with an underscore are internal.
"""

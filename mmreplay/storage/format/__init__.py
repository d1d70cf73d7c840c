"""The bytes of each kind of file. docs/format.md describes them."""

"""How fields lie in columns, files and blocks. It is plain data, which kernels and storage share."""

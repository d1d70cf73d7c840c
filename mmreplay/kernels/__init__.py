"""All numba code, and every raw address. The rest of the package sees only arrays and objects.

A kernel takes addresses rather than arrays. So one compilation serves every dtype, and a call costs a
fraction of a microsecond. Three rules keep that safe:

- Only this folder calls kernels. The function or object that does owns all the memory that it passes, and
  holds on to it until the call returns.
- A kernel checks each link and offset that it reads from a file.
- A kernel never raises or allocates. If it needs a file that is not mapped, or finds damage, it leaves a
  *stop* in its table and returns how far it got. Python maps the file and calls again from there.

A parameter named `x_address` points at a struct, and one of type `Arrays` at a tuple of numpy arrays.
"""

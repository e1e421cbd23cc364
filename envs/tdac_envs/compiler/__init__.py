"""Machine code through Numba, for this package and for ``sb3_tdac``. Nothing here is public."""

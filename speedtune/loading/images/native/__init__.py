"""The loops over pixels. numba compiles them once for a machine, in a process of its own.

They take plain pointers, allocate nothing and raise nothing, so their machine code runs without
numba. A *stride* is the distance between rows, in items of the pointer that it goes with. A pixel
has four bytes, as Pillow keeps RGB. Each formula has the precision and the order of operations of
Pillow's, since any other would round differently.
"""

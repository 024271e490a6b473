"""`fuse_transforms`: runs known image operations as compiled kernels that give the same bits.

Only `fusing` is imported by a job that has no images.
"""

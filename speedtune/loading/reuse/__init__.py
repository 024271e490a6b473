"""Work and memory that loading need not spend twice: `reuse_buffers` and `sample_cache`."""

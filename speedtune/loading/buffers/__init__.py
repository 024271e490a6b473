"""`reuse_buffers`: sends batches in shared memory that is filled again and again."""

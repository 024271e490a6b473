# Samples that wait on storage: threads compete with worker processes.
target: ../examples/dataset.py:make_dataset
batch_size: 32
fetch_threads: auto
budget: 15

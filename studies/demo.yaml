# With no target, this tunes the built-in demo: here with a stand-in for a 50 ms GPU step.
batch_size: 32
step: 0.05
budget: 15

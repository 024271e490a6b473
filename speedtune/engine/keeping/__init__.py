"""`keep_workers`: workers outlive their epoch, and load the next one as new workers would.

Start at `kept_workers.py`. Each worker's own side is in `workers/resting/`.
"""

"""What speedtune's own samplers, buffers, cache and seeding gain and cost."""

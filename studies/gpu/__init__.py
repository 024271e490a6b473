"""Measurements that need a real GPU."""

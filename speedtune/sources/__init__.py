"""What the command line can tune: folders, text files, Python objects and study files."""

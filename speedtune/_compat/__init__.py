"""Every use of a private API of torch or Lightning, as operations with contract tests."""

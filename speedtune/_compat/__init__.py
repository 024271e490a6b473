"""Every use of a private API of another library, as operations with contract tests."""

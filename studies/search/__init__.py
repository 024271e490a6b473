"""How good the picks, the reported rates and the advice of a search are."""

"""The checks of `raywake doctor`."""

"""Release 0.2.0's name for ``compiler``. It holds only what that release's pickled environments refer to."""
